# The defaults of every run. Each group below is a folder of choices; `evenstep --help` lists them.
# docs/config.md explains every key.
defaults:
  - _self_
  - augment: none  # before `dataset`, so that a dataset can override it
  - dataset: fashion_sample
  - sampler: shuffle
  - loader: auto
  - schedule: by_dataset
  - model: small_cnn
  - task: classification
  - optimizer: sgd
  - train_step: null
  - lr: cosine
  - logger: files
  - callbacks: null
  - launch: default
  - parallel: ddp
  - search: null
  - experiment: null
  - debug: null
  - optional local: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
batch_size: 48  # records in one optimizer step, over all ranks
micro_batch_size: null  # records in one forward pass; null means no gradient accumulation
batch_ramp: null  # smaller batches first: [{until: 1_000_000tokens, batch_size: 16}, ...]
val_batch_size: null  # per rank; null is the size of a micro-batch

precision: fp32  # or bf16, fp16
exact: false  # the same bits on any number of ranks
compile: false
compile_mode: null  # torch.compile's mode, such as max-autotune
deterministic: false  # bit-identical results on a GPU too, at some cost in speed
tf32: null  # for fp32 on a GPU; null is torch's default: on for convolutions only
cudnn_benchmark: false  # lets cuDNN pick the fastest kernels, for inputs of one size
channels_last: false  # the faster layout for convolutions on a GPU
sync_batchnorm: null  # BatchNorm's statistics over all ranks; null: unless micro_batch_size is set
clip_grad_norm: null
ema_decay: null  # such as 0.999: also validates and saves a moving average of the weights
find_unused_parameters: false  # DDP's option, for a model that skips some parameters in a step
keep_in_eval: []  # modules that stay in eval mode while training, such as [backbone, task.teacher]
param_groups:
  decay_norms_and_biases: true
  lr_scale: {}  # LR multipliers by module name, such as {features: 0.1}; 0 freezes
  layer_decay: null  # such as 0.75: each layer's LR is this share of the next one's
  layers: null  # the layers' names, from the input on; null takes the model's repeated blocks
optimizers: {}  # more optimizers, as NAME: {_target_: ..., lr: ..., params: [modules]}
train_step: null  # what a step does with its batch; null is backward, then optimize
skip_steps: []  # steps that change no weight, as [[first, last], ...]
test_at_end: false  # score best.pt on the test split when the run finishes
accept: []  # checks whose refusal you waive, by the name that the refusal gives

best:  # the metric that selects best.pt; null uses the task's default
  metric: null
  mode: null  # min or max; needed unless the task states it, or the metric is well known
  patience: null  # early stopping: end the run after this long without a new best
checkpoint:
  keep: 2  # how many recent checkpoints to keep, last.pt included
  keep_every: null  # a duration, such as 10epochs: checkpoints at its multiples are kept for good
  only_trained: false  # leave out frozen weights that building the model gives anyway
  background: true  # training waits only for a copy of the state in host memory
  gather: true  # under FSDP: put the whole weights into last.pt and best.pt
  remote: null  # a URL such as s3://bucket/run, to which the run is mirrored at each save
  remote_code: false  # mirror code/ too: your source files, which may hold secrets

parent:  # the run that this one is forked from
  run: null
  checkpoint: last  # or best, or a file's name; null is the last one before skip_steps
  take: all  # or weights, to load only the weights and start at step 0

# Defaults shared by all choices of these groups.
dataset:
  train: null
  val: null
  test: null
  extra_val: {}  # more validation sets, by name
  lanes: null  # for a sharded iterable: so many readers in all, shared out over the ranks
  token_budget: null  # a record is then a bucket of items of like length, with so many tokens
  collate: null
  val_fraction: null  # null: the data's own validation split, or else default_val_fraction
  default_val_fraction: null  # null: a tenth if there is a test split, and else nothing
  folds: null
  fold: 0
  split_seed: 0
  split_by: name  # or index, which ignores copies and groups
  mean: ${pretrained:mean,null}  # for normalization: a pretrained model's; null is ImageNet's
  std: ${pretrained:std,null}
schedule:
  last_batch: carry  # or short, drop
  records_per_epoch: null
  validate_first: false
launch:
  nproc: null  # ranks on this machine; null is one per visible GPU, or 1 on a CPU
  device: auto  # or cpu, cuda
  max_gpus: null  # the most GPUs that a null nproc takes
  backend: auto  # nccl on GPUs; gloo lets several ranks share one
  collective_timeout: null  # wall time that a rank waits for the others; null is torch's default
  max_restarts: 0
  time_limit: null  # wall time, such as 4hours, at which the run saves and stops
  stall_limit: null  # wall time without a step, such as 10minutes, after which the run fails
  slots: null  # sweep jobs to run in parallel; null is as many as fit on the GPUs, or 1 on a CPU
parallel:
  kind: ddp
  blocks: null  # the classes of the modules to shard and recompute one by one; null goes by size
  min_block_size: 1_000_000  # in parameters
  activation_checkpointing: false  # recompute each block in the backward pass, to save memory
  shard_ranks: null  # the ranks that share one copy of the model; null is a node's
  half_weights: false  # under FSDP with bf16 or fp16: all-gather the weights in that type
  meta_init: false  # build the model on the meta device, and initialize it block by block
logger: {}
callbacks: {}
resolvers: {}  # functions for interpolation: {mul: operator.mul} gives ${mul:2,3}

hydra:
  run:
    dir: runs/${new_folder:}
  sweep:
    dir: sweeps/${new_folder:}
    subdir: ${job_folder:}
  output_subdir: null
