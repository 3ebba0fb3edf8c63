seed: 0
batch_size: 8
micro_batch_size: null
val_batch_size: null
precision: fp32
compile: false
deterministic: false
clip_grad_norm: null
ema_decay: null
find_unused_parameters: false
param_groups:
  decay_norms_and_biases: false
  lr_scale: {}
best:
  metric: null
  mode: null
  patience: null
checkpoint:
  keep: 2
parent:
  run: null
  checkpoint: last
  take: all
dataset:
  train:
    _target_: toys.own.Blobs
    size: 32
  val:
    _target_: toys.own.Blobs
    size: 11
  test: null
  collate: null
  val_fraction: 0
  folds: null
  fold: 0
  split_seed: 0
  mean: null
  std: null
schedule:
  last_batch: carry
  records_per_epoch: null
  validate_first: false
  kind: by_dataset
  length: 2epochs
  validate_every: never
  checkpoint_every: 1epoch
  log_every: 20batches
launch:
  nproc: null
  device: cpu
  max_restarts: 0
  time_limit: null
  slots: null
logger: {}
augment:
  _target_: evenstep.augment.Augment
sampler:
  _target_: evenstep.samplers.Sequential
loader:
  _target_: evenstep.loaders.auto
  workers: 0
  prefetch: 2
model:
  _target_: toys.own.mlp
task:
  _target_: training.test_own_models.Headed
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9
lr:
  _target_: evenstep.clock.Constant
  warmup: null
