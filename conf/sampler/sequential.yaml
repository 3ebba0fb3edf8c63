# No shuffling: the dataset's own order, repeated.
_target_: evenstep.samplers.Sequential
