# @package _global_
# Does it run at all? A few steps, with validation and a checkpoint.
schedule:
  length: 4batches
  log_every: 1batch
