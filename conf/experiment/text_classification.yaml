# @package _global_
# distilbert on a table of `text` and `label`. Set dataset.root, or dataset.name for the Hub.
defaults:
  - override /dataset: huggingface
  - override /model: huggingface
  - override /task: sequence_classification
  - override /sampler: by_length
  - override /optimizer: adamw
dataset:
  text_column: text
  label_column: label
  tokenizer: ${model.name}
  default_val_fraction: 0.2  # unless the data has a validation split of its own
model:
  name: distilbert/distilbert-base-uncased
  head: classification
  num_classes: ${data:num_classes}
batch_size: 16
clip_grad_norm: 1.0
param_groups:
  decay_norms_and_biases: false
optimizer:
  lr: 5e-5
schedule:
  length: 2epochs
launch:
  max_gpus: 1
