# @package _global_
# The usual CIFAR-10 baseline, for one GPU: ResNet-18, batch 128, 200 epochs.
defaults:
  - override /dataset: cifar10
  - override /model: resnet18
batch_size: 128
cudnn_benchmark: true
channels_last: true
optimizer:
  lr: 0.1
  nesterov: false
lr:
  warmup: null
schedule:
  length: 200epochs
  last_batch: short
  log_every: 100batches
launch:
  max_gpus: 1
