# The peak rate throughout. A run can be made longer without a change to it.
_target_: evenstep.clock.Constant
warmup: null
