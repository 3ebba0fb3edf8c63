# Photos: decoded in threads, at a reduced scale where that loses nothing.
_target_: evenstep.loaders.Threads
workers: null  # threads per rank; null goes by the cores
prefetch: 2  # micro-batches
cache: null  # a short side, such as 256: keeps the photos decoded, at that size, on the disk
