# @package _global_
# Fine-tunes on 20 labels a class: the head, then the upper layers too, then everything.
# To start from a run of experiment=byol, add parent.run=FOLDER parent.take=weights.
defaults:
  - override /task: null
  - override /optimizer: adamw
  - override /schedule: by_batches
dataset:
  train: {_target_: evenstep_lab.unfreeze.fashion_subset, split: fit, per_class: 20}
  val: {_target_: evenstep_lab.unfreeze.fashion_subset, split: val, per_class: 50}
  extra_val:
    dim:
      _target_: evenstep_lab.unfreeze.fashion_subset
      split: val
      per_class: ${dataset.val.per_class}
      brightness: 0.5
task: {_target_: evenstep_lab.unfreeze.WithConfusion, label_smoothing: 0.1}
callbacks:
  upper:
    _target_: evenstep.callbacks.Freeze
    modules: [features.11, features.12, features.14, features.15]
    until: 25%
  lower:
    _target_: evenstep.callbacks.Freeze
    modules: [features.0, features.2, features.4, features.5, features.7, features.9]
    until: 50%
batch_size: 40
micro_batch_size: 20
optimizer:
  lr: 3e-3
param_groups:
  lr_scale: {features: 0.3}
schedule:
  length: 400batches
launch:
  nproc: 1
