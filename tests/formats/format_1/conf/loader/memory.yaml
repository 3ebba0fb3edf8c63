# Arrays, gathered and augmented a batch at a time on the training device.
_target_: evenstep.loaders.Memory
workers: null  # it has none; the key is here so that a sweep over loaders can set it
