# A fresh random subset each epoch, with no record twice.
_target_: evenstep.samplers.Partial
size: null  # over all ranks; null is the epoch's length
