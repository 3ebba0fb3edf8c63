# @package _global_
# A pretrained timm model on your image folder. Set dataset.root. Needs the `timm` extra.
defaults:
  - override /dataset: image_folder
  - override /model: timm
  - override /optimizer: adamw
batch_size: 32
param_groups:
  decay_norms_and_biases: false
dataset:
  default_val_fraction: 0.2  # unless the folder has a val/ of its own
augment:
  scale: [0.5, 1.0]
cudnn_benchmark: true
channels_last: true
optimizer:
  lr: 5e-4
lr:
  warmup: 10%
schedule:
  length: 5epochs
  log_every: 10batches
launch:
  max_gpus: 1
