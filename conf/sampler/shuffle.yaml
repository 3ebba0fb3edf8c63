# Every record once per pass, reshuffled for each pass.
_target_: evenstep.samplers.Shuffle
buffer: 1000  # for an iterable dataset: this many records are shuffled at a time
