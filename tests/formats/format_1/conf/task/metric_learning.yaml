# @package _global_
# Embeddings: a batch-hard triplet loss, and recall@1. Pair it with sampler=pk or triplet.
micro_batch_size: 24  # the pool that is mined, kept apart from the number of ranks
task:
  _target_: evenstep_lab.tasks.MetricLearning
  margin: 0.2
