# @package _global_
# All of Fashion-MNIST in under 20 minutes on 2 cores. It validates on a held-out split.
defaults:
  - override /dataset: fashion_mnist
batch_size: 64
dataset:
  default_val_fraction: 0.05
model:
  width: 24
task:
  label_smoothing: 0.1
optimizer:
  lr: 0.08
schedule:
  length: 15epochs
  log_every: 100batches
launch:
  max_gpus: 1
