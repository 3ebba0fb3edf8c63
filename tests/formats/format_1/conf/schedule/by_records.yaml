# An epoch is a fixed number of records, whatever the dataset, the sampler or the GPU count.
kind: by_records
records_per_epoch: 5_000
length: 10epochs
validate_every: 1epoch
checkpoint_every: 1epoch
log_every: 20batches
