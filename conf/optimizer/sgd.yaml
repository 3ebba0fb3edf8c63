# SGD with momentum: the usual choice for convolutional networks.
_target_: torch.optim.SGD
lr: 0.05  # the peak rate, which the `lr` group shapes
momentum: 0.9
nesterov: true
weight_decay: 5e-4
