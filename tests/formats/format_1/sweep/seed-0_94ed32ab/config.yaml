seed: 0
batch_size: 8
micro_batch_size: null
val_batch_size: null
precision: fp32
compile: false
deterministic: false
clip_grad_norm: null
ema_decay: 0.9
find_unused_parameters: false
param_groups:
  decay_norms_and_biases: true
  lr_scale: {}
best:
  metric: null
  mode: null
  patience: null
checkpoint:
  keep: 1
parent:
  run: null
  checkpoint: last
  take: all
dataset:
  train:
    _target_: evenstep_lab.datasets.fashion_sample
    split: train
  val: null
  test:
    _target_: evenstep_lab.datasets.fashion_sample
    split: test
  collate: null
  val_fraction: 0
  folds: null
  fold: 0
  split_seed: 0
  mean:
  - 0.286
  std:
  - 0.353
schedule:
  last_batch: carry
  records_per_epoch: null
  validate_first: false
  kind: by_batches
  length: 40batches
  validate_every: 20batches
  checkpoint_every: 100batches
  log_every: 10batches
launch:
  nproc: null
  device: auto
  max_restarts: 0
  time_limit: null
  slots: null
logger: {}
augment:
  _target_: evenstep.augment.CropFlip
  padding: 1
  flip: true
  mean:
  - 0.286
  std:
  - 0.353
  when:
    _target_: evenstep.augment.When
    start: null
    until: null
    off_for_last: null
    ramp: null
sampler:
  _target_: evenstep.samplers.Shuffle
  buffer: 1000
loader:
  _target_: evenstep.loaders.auto
  workers: null
  prefetch: 2
model:
  _target_: evenstep_lab.models.SmallCNN
  num_classes: 10
  channels: 1
  width: 2
  dropout: 0.2
task:
  _target_: evenstep_lab.tasks.Classification
  label_smoothing: 0.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
lr:
  _target_: evenstep.clock.Cosine
  warmup: 5%
  final: 0.0
