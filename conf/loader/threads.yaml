# Photos: decoded in threads, at a reduced scale if the crop is still large enough.
_target_: evenstep.loaders.Threads
workers: null  # threads per rank; null chooses from the number of cores
prefetch: 2  # micro-batches to load ahead
cache: null  # such as 256: caches decoded photos on disk, shrunk to this short side
