# The dataset's own order, pass after pass.
_target_: evenstep.samplers.Sequential
