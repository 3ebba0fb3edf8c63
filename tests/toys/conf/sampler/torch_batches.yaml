_target_: torch.utils.data.BatchSampler
sampler: {_target_: torch.utils.data.RandomSampler}
drop_last: false
