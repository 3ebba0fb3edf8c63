# No epochs: everything counts in optimizer steps.
kind: by_batches
length: 1000batches
validate_every: 100batches
checkpoint_every: 100batches
log_every: 20batches
