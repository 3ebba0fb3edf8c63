# No epochs: everything counts in optimizer steps.
kind: by_batches
length: 1250batches
validate_every: 125batches
checkpoint_every: 125batches
log_every: 20batches
