# An epoch is the training set's length, whatever the sampler or the GPU count.
kind: by_dataset
length: 10epochs
validate_every: 1epoch
checkpoint_every: 1epoch
log_every: 20batches
