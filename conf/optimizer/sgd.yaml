# SGD with momentum: the usual choice for convolutional networks.
_target_: torch.optim.SGD
lr: 0.05  # the peak rate, which the `lr` group shapes
momentum: 0.9  # 0 is plain SGD
nesterov: true  # use Nesterov's momentum
weight_decay: 5e-4
