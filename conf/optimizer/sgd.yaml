# SGD with momentum: the usual choice for convolutional networks.
_target_: torch.optim.SGD
lr: 0.05  # the peak; the `lr` group gives the shape
momentum: 0.9
nesterov: true
weight_decay: 5e-4
