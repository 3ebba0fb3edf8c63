# Every record once a pass, each pass in a fresh order.
_target_: evenstep.samplers.Shuffle
buffer: 1000  # for an iterable dataset: so many records are shuffled at a time
