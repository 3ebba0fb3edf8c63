# One of torch's schedulers. Copy this file for any other.
_target_: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts
every: 1batch  # how often its step() is called
T_0: 200  # the first cycle's length, in the scheduler's steps
T_mult: 2  # each cycle is so many times as long as the last
