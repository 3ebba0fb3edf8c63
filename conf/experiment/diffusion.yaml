# @package _global_
# A small diffusion model of the bundled sample. Its pictures come from the averaged weights.
defaults:
  - override /augment: normalize
  - override /model: null
  - override /task: null
  - override /optimizer: adamw
  - override /lr: constant  # the average does what a decay would
  - override /schedule: by_batches
  - override /callbacks: samples
dataset:
  mean: [0.5]  # from -1 to 1
  std: [0.5]
model: {_target_: evenstep_lab.diffusion.Denoiser, width: 24}
task: {_target_: evenstep_lab.diffusion.Diffusion, sampling_steps: 10}
batch_size: 32
micro_batch_size: 16
val_batch_size: 50
ema_decay: 0.99
clip_grad_norm: 1.0
optimizer:
  lr: 3e-3
lr:
  warmup: 5%
callbacks:
  samples:
    every: 20%
schedule:
  length: 1200batches
  validate_every: 50%  # each validation samples 1,000 images from both sets of weights
  checkpoint_every: 300batches
  log_every: 50batches
launch:
  nproc: 1
