# SGD with momentum: the usual choice for convolutional networks.
_target_: torch.optim.SGD
lr: 0.1  # the peak; the `lr` group gives the shape
momentum: 0.9
nesterov: false
weight_decay: 5e-4
