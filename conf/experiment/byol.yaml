# @package _global_
# Self-supervised features of the bundled sample. Labels are read only by the kNN probe.
defaults:
  - override /augment: normalize
  - override /model: null
  - override /task: null
  - override /optimizer: adamw
augment:
  _target_: evenstep_lab.byol.TwoViews
model: {_target_: evenstep_lab.byol.StudentAndTeacher, width: 16, projection: 64}
task: {_target_: evenstep_lab.byol.BYOL, momentum: 0.9, neighbours: 10}
batch_size: 64
micro_batch_size: 32
optimizer:
  lr: 1e-3
param_groups:
  lr_scale: {predictor: 10}  # a predictor that keeps up guards against collapse
schedule:
  length: 10epochs
  validate_every: 2epochs
  validate_first: true
launch:
  nproc: 1
