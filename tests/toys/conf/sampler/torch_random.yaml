_target_: torch.utils.data.RandomSampler
