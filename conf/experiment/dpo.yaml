# @package _global_
# DPO on a table of `prompt`, `chosen` and `rejected`. Set dataset.root, or dataset.name for the Hub.
# To start from an earlier run, add parent.run=RUN.
defaults:
  - override /dataset: preferences
  - override /model: huggingface
  - override /task: dpo
  - override /optimizer: adamw
dataset:
  tokenizer: ${model.name}
  default_val_fraction: 0.05  # unless the data has a validation split of its own
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
parent:
  take: weights
checkpoint:
  only_trained: true
batch_size: 16
micro_batch_size: 2
clip_grad_norm: 1.0
param_groups:
  decay_norms_and_biases: false
optimizer:
  lr: 5e-6
schedule:
  length: 1epoch
  validate_first: true
