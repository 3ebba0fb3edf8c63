seed: 0
batch_size: 6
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
ema_decay: null
find_unused_parameters: false
keep_in_eval: []
param_groups:
  decay_norms_and_biases: true
  lr_scale: {}
  layer_decay: null
  layers: null
optimizers: {}
test_at_end: false
best:
  metric: null
  mode: null
  patience: null
checkpoint:
  keep: 1
  only_trained: false
  background: true
  gather: true
  remote: null
parent:
  run: null
  checkpoint: last
  take: all
dataset:
  train:
    _target_: evenstep.sources.array_files
    root: images.npz
    splits: null
    label_type: null
    split: train
  val:
    _target_: evenstep.sources.array_files
    root: images.npz
    splits: null
    label_type: null
    split: val
  test:
    _target_: evenstep.sources.array_files
    root: images.npz
    splits: null
    label_type: null
    split: test
  extra_val: {}
  lanes: null
  collate: null
  val_fraction: 0.25
  folds: null
  fold: 0
  split_seed: 0
  mean: null
  std: null
  root: images.npz
  splits: null
  label_type: null
schedule:
  last_batch: carry
  records_per_epoch: null
  validate_first: false
  kind: by_batches
  length: 8batches
  validate_every: 3batches
  checkpoint_every: 100batches
  log_every: 1batch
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
parallel:
  kind: ddp
  blocks: null
  min_block_size: 1000000
  activation_checkpointing: false
  shard_ranks: null
  half_weights: false
  meta_init: false
logger: {}
callbacks:
  stop:
    _target_: toys.own.StopAt
    step: 4
resolvers: {}
augment:
  _target_: evenstep.augment.Augment
sampler:
  _target_: evenstep.samplers.Shuffle
  buffer: 1000
loader:
  _target_: evenstep.loaders.auto
  workers: 0
  prefetch: 2
model:
  _target_: evenstep_lab.models.SmallCNN
  num_classes: 3
  channels: 1
  width: 1
  dropout: 0.0
task:
  _target_: evenstep_lab.tasks.Classification
  label_smoothing: 0.0
optimizer:
  _target_: torch.optim.SGD
  lr: 0.05
  momentum: 0
  nesterov: false
  weight_decay: 0.0005
lr:
  _target_: evenstep.clock.Cosine
  warmup: 5%
  final: 0.0
