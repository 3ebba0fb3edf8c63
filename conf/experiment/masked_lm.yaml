# @package _global_
# distilbert learns to fill in the `text` of a table. Set dataset.root, or dataset.name for the Hub.
defaults:
  - override /augment: mask_tokens
  - override /dataset: huggingface
  - override /model: huggingface
  - override /task: huggingface
  - override /optimizer: adamw
dataset:
  text_column: text
  tokenizer: ${model.name}
  default_val_fraction: 0.1
model:
  name: distilbert/distilbert-base-uncased
  head: masked_lm
batch_size: 16
clip_grad_norm: 1.0
param_groups:
  decay_norms_and_biases: false
optimizer:
  lr: 5e-5
schedule:
  length: 2epochs
  validate_first: true
launch:
  max_gpus: 1
