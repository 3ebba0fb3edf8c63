# Embeddings: a batch-hard triplet loss, and recall@1. Pair it with sampler=pk or triplet.
_target_: evenstep_lab.tasks.BatchHardTriplets
margin: 0.2
