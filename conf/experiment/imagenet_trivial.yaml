# @package _global_
# ResNet-50 on ImageNet, after torchvision's recipe of 600 epochs, for 8 GPUs. Set dataset.root.
defaults:
  - override /dataset: image_folder
  - override /augment: imagenet_mix
  - override /model: torchvision
batch_size: 1024
micro_batch_size: 128
precision: bf16
cudnn_benchmark: true
channels_last: true
ema_decay: 0.9999
augment:
  base:
    size: 224
    start_size: 176
    full_size_at: 95%
    val_crop: 0.965
    policy: trivial_wide
    policy_interpolation: bilinear
    erasing: 0.1
task:
  label_smoothing: 0.1
optimizer:
  lr: 0.5
  nesterov: false
  weight_decay: 2e-5
param_groups:
  decay_norms_and_biases: false
lr:
  warmup: 5epochs
schedule:
  length: 600epochs
  checkpoint_every: 15minutes
  log_every: 100batches
