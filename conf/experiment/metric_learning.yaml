# @package _global_
# Embeddings of the bundled sample, with P x K batches and a batch-hard triplet loss.
defaults:
  - override /sampler: pk
  - override /task: metric_learning
  - override /optimizer: adamw
batch_size: 24
sampler:
  k: 4
model:
  num_classes: 64  # the embedding's size
augment:
  padding: 1
schedule:
  length: 8epochs
