# NVIDIA DALI, which decodes on the GPU if there is one. Needs the `dali` extra.
_target_: evenstep.loaders.Dali
workers: null  # threads per rank; null goes by the cores
prefetch: 2  # micro-batches
