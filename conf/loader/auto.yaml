# The fastest loader that fits the dataset. `evenstep plan` shows which.
_target_: evenstep.loaders.auto
workers: null  # per rank; null chooses from the number of cores
prefetch: 2
