# A constant LR, which stays the same if you extend the run.
_target_: evenstep.clock.Constant
warmup: null
