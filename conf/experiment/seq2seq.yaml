# @package _global_
# flan-t5 on a table of `text` and `target`. Set dataset.root, or dataset.name for the Hub.
defaults:
  - override /dataset: huggingface
  - override /model: huggingface
  - override /task: seq2seq
  - override /optimizer: adamw
dataset:
  text_column: text
  target_column: target
  tokenizer: ${model.name}
  default_val_fraction: 0.1
model:
  name: google/flan-t5-small
  head: seq2seq_lm
batch_size: 16
clip_grad_norm: 1.0
param_groups:
  decay_norms_and_biases: false
optimizer:
  lr: 3e-4
schedule:
  length: 2epochs
  validate_first: true
launch:
  max_gpus: 1
