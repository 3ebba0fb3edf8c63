# The fastest loader that fits the dataset. The plan names it.
_target_: evenstep.loaders.auto
workers: null  # per rank; null goes by the cores
prefetch: 2
