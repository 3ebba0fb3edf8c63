# @package _global_
# Matches docstrings with their code, by a contrastive loss with a learned temperature: no download.
defaults:
  - override /dataset: null
  - override /model: null
  - override /task: null
  - override /optimizer: adamw
dataset:
  train: {_target_: evenstep_lab.embedding.docstrings_and_code, split: train}
  val: {_target_: evenstep_lab.embedding.docstrings_and_code, split: val}
model: {_target_: evenstep_lab.embedding.BagOfWords, width: 1024, buckets: 8192, temperature: 0.07}
task: {_target_: evenstep_lab.embedding.Contrastive}
batch_size: 256  # a text has 255 negatives, in validation too
micro_batch_size: 64  # which changes only the memory
param_groups:
  decay_norms_and_biases: false
  lr_scale: {words: 0.1}  # or they learn the few thousand pairs by heart
optimizer:
  lr: 0.1
loader:
  workers: 0
schedule:
  length: 4epochs
  validate_first: true
