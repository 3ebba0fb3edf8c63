# Any dataset, in worker processes that live for the whole run.
_target_: evenstep.loaders.in_workers
workers: null  # per rank; null chooses from the number of cores
prefetch: 2  # micro-batches that each worker loads ahead
