# @package _global_
# ResNet-50 on ImageNet, the classic 90 epochs, for 8 GPUs. Set dataset.root.
defaults:
  - override /dataset: image_folder
  - override /model: torchvision
  - override /lr: step
batch_size: 256
micro_batch_size: 32  # the per-GPU batch on 8 GPUs, so BatchNorm sees the same batches on fewer
precision: bf16
cudnn_benchmark: true
channels_last: true
optimizer:
  lr: 0.1
  nesterov: false
  weight_decay: 1e-4
lr:
  milestones: [30epochs, 60epochs]
schedule:
  length: 90epochs
  checkpoint_every: 15minutes
  log_every: 100batches
