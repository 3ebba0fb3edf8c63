# @package _global_
# A character-level language model, scheduled by batches. dataset.root takes your own text file.
defaults:
  - override /dataset: text
  - override /model: char_transformer
  - override /task: language_model
  - override /optimizer: adamw
  - override /schedule: by_batches
batch_size: 32
clip_grad_norm: 1.0
param_groups:
  decay_norms_and_biases: false
optimizer:
  lr: 4e-3
loader:
  workers: 0
schedule:
  length: 1500batches
  validate_every: 250batches
  checkpoint_every: 250batches
launch:
  max_gpus: 1
