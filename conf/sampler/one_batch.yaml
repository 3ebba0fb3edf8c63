# The same records at every step, as debug=overfit uses it.
_target_: evenstep.samplers.OneBatch
