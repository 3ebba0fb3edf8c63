# @package _global_
# A GAN on the bundled sample, with three steps of the critic for each of the generator.
defaults:
  - override /augment: normalize
  - override /model: null
  - override /task: null
  - override /schedule: by_batches
  - override /callbacks: samples
dataset:
  mean: [0.5]  # from -1 to 1, as the generator's output is
  std: [0.5]
model: {_target_: evenstep_lab.gan.GAN, latent: 32, width: 16}
task: {_target_: evenstep_lab.gan.Adversarial}
optimizers:
  critic: {_target_: torch.optim.Adam, lr: 5e-4, betas: [0.5, 0.99], params: [critic]}
  generator: {_target_: torch.optim.Adam, lr: 2e-3, betas: [0.5, 0.99], params: [generator], every: 3}
batch_size: 32
micro_batch_size: 16
schedule:
  length: 7500batches
  validate_every: 750batches
  checkpoint_every: 750batches
  log_every: 150batches
launch:
  nproc: 1
