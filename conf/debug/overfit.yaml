# @package _global_
# Can it learn at all? The same records at every step, so train/loss should fall to about 0.
# They are still augmented and dropped out, and label smoothing sets a floor.
defaults:
  - override /sampler: one_batch
schedule:
  length: 200batches
  validate_every: never
  checkpoint_every: never
  log_every: 10batches
