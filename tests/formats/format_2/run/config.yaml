seed: 0
batch_size: 8
micro_batch_size: null
batch_ramp: null
val_batch_size: null
precision: fp32
exact: false
compile: false
compile_mode: null
deterministic: false
tf32: null
cudnn_benchmark: false
channels_last: false
sync_batchnorm: false
clip_grad_norm: null
ema_decay: 0.5
find_unused_parameters: false
keep_in_eval: []
param_groups:
  decay_norms_and_biases: true
  lr_scale: {}
  layer_decay: null
  layers: null
optimizers:
  head:
    _target_: torch.optim.Adam
    lr: 0.01
    params:
    - '2'
test_at_end: false
best:
  metric: null
  mode: null
  patience: null
checkpoint:
  keep: 1
  only_trained: false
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
  extra_val: {}
  lanes: null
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
  validate_every: 2batches
  checkpoint_every: 1epoch
  log_every: 20batches
launch:
  nproc: null
  device: cpu
  max_gpus: null
  backend: auto
  collective_timeout: null
  max_restarts: 0
  time_limit: null
  stall_limit: null
  slots: null
logger: {}
callbacks:
  stop:
    _target_: toys.own.StopAt
    step: 5
  freeze:
    _target_: evenstep.callbacks.Freeze
    modules:
    - '0'
    until: 6batches
resolvers: {}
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
  _target_: toys.own.Stoppable
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9
lr:
  _target_: evenstep.clock.Plateau
  warmup: null
  factor: 0.1
  patience: 0
  threshold: 0.5
  cooldown: 0
  final: 0.0
