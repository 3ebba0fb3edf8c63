# L-BFGS, for small smooth problems with large batches. It computes a step's loss many times.
_target_: torch.optim.LBFGS
lr: 1.0
max_iter: 20  # the most iterations in one step
line_search_fn: strong_wolfe  # null takes steps of a fixed size
