# Any dataset, in worker processes that live for the whole run.
_target_: evenstep.loaders.in_workers
workers: null  # per rank; null goes by the cores
prefetch: 2  # micro-batches for each worker
