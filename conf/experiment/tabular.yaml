# @package _global_
# An MLP on a table. Set dataset.root and dataset.label_column.
# To predict a number, add dataset.label_type=number task=regression.
defaults:
  - override /dataset: table
  - override /model: mlp
  - override /optimizer: adamw
dataset:
  default_val_fraction: 0.2  # unless the data has a validation split of its own
batch_size: 64
optimizer:
  lr: 2e-3
schedule:
  length: 20epochs
launch:
  max_gpus: 1
