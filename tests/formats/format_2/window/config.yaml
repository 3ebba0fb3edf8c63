seed: 0
batch_size: 4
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
    _target_: evenstep.sources.tokens
    name: null
    root: texts.csv
    subset: null
    splits: null
    tokenizer: bytes
    context: 40
    text_column: text
    prompt_column: null
    packing: documents
    too_long: refuse
    cache_gb: null
    split: train
  val:
    _target_: evenstep.sources.tokens
    name: null
    root: texts.csv
    subset: null
    splits: null
    tokenizer: bytes
    context: 40
    text_column: text
    prompt_column: null
    packing: documents
    too_long: refuse
    cache_gb: null
    split: val
  test:
    _target_: evenstep.sources.tokens
    name: null
    root: texts.csv
    subset: null
    splits: null
    tokenizer: bytes
    context: 40
    text_column: text
    prompt_column: null
    packing: documents
    too_long: refuse
    cache_gb: null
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
  name: null
  root: texts.csv
  subset: null
  splits: null
  tokenizer: bytes
  context: 40
  text_column: text
  prompt_column: null
  packing: documents
  too_long: refuse
  cache_gb: null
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
  _target_: evenstep_lab.huggingface.transformers_model
  name: mistral
  head: causal_lm
  num_classes: null
  pretrained: false
  tokenizer: bytes
  config:
    vocab_size: 257
    hidden_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    num_key_value_heads: 1
    head_dim: 4
    intermediate_size: 4
    tie_word_embeddings: true
    initializer_range: 0.5
    sliding_window: 4
  lora: null
task:
  _target_: evenstep_lab.huggingface.CausalLM
  prompts: []
  tokenizer: bytes
  new_tokens: 40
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
