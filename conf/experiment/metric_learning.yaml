# @package _global_
# Embeddings of the bundled sample, with P x K batches and a batch-hard triplet loss.
defaults:
  - override /sampler: pk
  - override /task: metric_learning
  - override /optimizer: adamw
model:
  num_classes: 64  # the embedding's size
schedule:
  length: 8epochs
launch:
  max_gpus: 1
