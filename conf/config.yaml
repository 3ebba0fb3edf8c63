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

seed: 0  # for the weights, the order of records, augmentation and dropout
batch_size: 48  # records in one optimizer step, over all ranks
micro_batch_size: null  # records in one forward pass; null means no gradient accumulation
batch_ramp: null  # smaller batches first: [{until: 1_000_000tokens, batch_size: 16}, ...]
val_batch_size: null  # per rank; null is the size of a micro-batch

precision: fp32  # fp32, or autocast to bf16 or fp16
exact: false  # the same bits on any number of ranks
compile: false  # use torch.compile on the model
compile_mode: null  # torch.compile's mode, such as max-autotune
deterministic: false  # bit-identical results on a GPU too, at some cost in speed
tf32: null  # for fp32 on a GPU; null is torch's default: on for convolutions only
cudnn_benchmark: false  # lets cuDNN pick the fastest kernels, for inputs of one size
channels_last: false  # the faster layout for convolutions on a GPU
sync_batchnorm: null  # BatchNorm's statistics over all ranks; null: unless micro_batch_size is set
clip_grad_norm: null  # clip the step's gradient to this norm
ema_decay: null  # such as 0.999: also validates and saves a moving average of the weights
find_unused_parameters: false  # DDP's option, for a model that skips some parameters in a step
keep_in_eval: []  # modules that stay in eval mode while training, such as [backbone, task.teacher]
param_groups:
  decay_norms_and_biases: true  # false exempts them from weight decay
  lr_scale: {}  # LR multipliers by module name, such as {features: 0.1}; 0 freezes
  layer_decay: null  # such as 0.75: each layer's LR is this share of the next one's
  layers: null  # the layers' names, from the input on; null takes the model's repeated blocks
optimizers: {}  # more optimizers, as NAME: {_target_: ..., lr: ..., params: [modules]}
train_step: null  # what a step does with its batch; null is backward, then optimize
skip_steps: []  # steps that change no weight, as [[first, last], ...]
test_at_end: false  # score best.pt on the test split when the run finishes
accept: []  # checks whose refusal you waive, by the name that the refusal gives

best:
  metric: null  # the metric that selects best.pt; null is the task's, or else val/loss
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

parent:
  run: null  # the folder of the run that this one is forked from
  checkpoint: last  # last, best, another name or a file; null is the last before skip_steps
  take: all  # all, or weights to load only the weights and start at step 0

# Defaults shared by all choices of these groups.
dataset:
  train: null  # the _target_ and arguments of the training set
  val: null  # the same for validation
  test: null  # the same for the test set
  extra_val: {}  # more validation sets, by name
  lanes: null  # for a sharded iterable: so many readers in all, shared out over the ranks
  token_budget: null  # a record is then a bucket of items of like length, with so many tokens
  collate: null  # the _target_ of a collate function; null is torch's default_collate
  val_fraction: null  # the share to hold out; null is the data's own split, or the next key
  default_val_fraction: null  # for data with no such split; null is a tenth beside a test split
  folds: null  # the number of folds for cross-validation
  fold: 0  # the fold to validate on, from 0
  split_seed: 0  # seeds the holdout, which does not follow `seed`
  split_by: name  # name, or index to ignore copies and groups
  mean: ${pretrained:mean,null}  # for normalization: a pretrained model's; null is ImageNet's
  std: ${pretrained:std,null}  # as mean
schedule:
  last_batch: carry  # carry, short or drop
  records_per_epoch: null
  validate_first: false
launch:
  nproc: null  # ranks on this machine; null is one per visible GPU, or 1 on a CPU
  device: auto  # auto takes a GPU if there is one
  max_gpus: null  # the most GPUs that a null nproc takes
  backend: auto  # nccl on GPUs; gloo lets several ranks share one
  collective_timeout: null  # wall time that a rank waits for the others; null is torch's default
  max_restarts: 0  # how often to restart from the checkpoint after a rank fails
  time_limit: null  # wall time, such as 4hours, at which the run saves and stops
  stall_limit: null  # wall time without a step, such as 10minutes, after which the run fails
  slots: null  # sweep jobs to run in parallel; null is as many as fit on the GPUs, or 1 on a CPU
parallel:
  kind: ddp  # change it with parallel=...
  blocks: null  # the classes of the modules to shard and recompute one by one; null goes by size
  min_block_size: 1_000_000  # in parameters
  activation_checkpointing: false  # recompute each block in the backward pass, to save memory
  shard_ranks: null  # the ranks that share one copy of the model; null is a node's
  half_weights: false  # under FSDP with bf16 or fp16: all-gather the weights in that type
  meta_init: false  # build the model on the meta device, and initialize it block by block
logger: {}  # loggers by name, as NAME: {_target_: ...}
callbacks: {}  # callbacks by name, as NAME: {_target_: ...}
resolvers: {}  # functions for interpolation: {mul: operator.mul} gives ${mul:2,3}

hydra:
  run:
    dir: runs/${new_folder:}  # the run's folder; an unfinished run in it is resumed
  sweep:
    dir: sweeps/${new_folder:}  # a sweep's folder
    subdir: ${job_folder:}  # a job's folder, named from its overrides and its config
  output_subdir: null  # no .hydra folder: the run saves its own config.yaml
