# @package _global_
# SimCLR on the bundled sample: a contrastive loss over the whole batch, on any number of ranks.
defaults:
  - override /augment: normalize
  - override /model: null
  - override /task: null
  - override /optimizer: adamw
augment:
  _target_: evenstep_lab.byol.TwoViews
model: {_target_: evenstep_lab.simclr.Encoder, width: 16, projection: 64}
task: {_target_: evenstep_lab.simclr.SimCLR, temperature: 0.2}
batch_size: 128
optimizer:
  lr: 3e-3
schedule:
  length: 10epochs
  validate_every: 2epochs
  validate_first: true
