# The defaults of every run. Each group below is a folder of choices; `evenstep --help` lists them.
defaults:
  - _self_
  - augment: none  # before `dataset`, so that a dataset can bring its own
  - dataset: fashion_sample
  - sampler: shuffle
  - loader: auto
  - schedule: by_dataset
  - model: small_cnn
  - task: classification
  - optimizer: sgd
  - lr: cosine
  - logger: files
  - launch: default
  - search: null
  - experiment: null
  - debug: null
  - optional local: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
batch_size: 48  # records in one optimizer step, over all ranks
micro_batch_size: null  # records in one forward pass; null is a rank's whole share
val_batch_size: null  # per rank; null is the size of a micro-batch

precision: fp32  # or bf16, fp16
compile: false
deterministic: false  # identical bits on a GPU too, at some cost in speed
clip_grad_norm: null
ema_decay: null  # say 0.999: also scores and saves an average of the weights
find_unused_parameters: false  # for a model that leaves some out of a step, on several ranks
param_groups:
  decay_norms_and_biases: true
  lr_scale: {}  # by module name, such as {features: 0.1}; 0 freezes

best:  # what best.pt is best at; null leaves it to the task
  metric: null
  mode: null  # min or max
  patience: null  # a duration without a new best, after which the run ends
checkpoint:
  keep: 2  # last.pt, and so many less one before it

parent:  # the run that this one is forked from
  run: null
  checkpoint: last  # or best, or a file's name
  take: all  # or weights, to start at step 0 with them

# What every choice in these groups starts from.
dataset:
  train: null
  val: null
  test: null
  collate: null
  val_fraction: 0
  folds: null
  fold: 0
  split_seed: 0
  mean: null  # for the augmentations; null is ImageNet's
  std: null
schedule:
  last_batch: carry  # or short, drop
  records_per_epoch: null
  validate_first: false
launch:
  nproc: null  # every visible GPU, or 1 on a CPU
  device: auto  # or cpu, cuda
  max_restarts: 0
  time_limit: null  # wall time, such as 4hours, at which the run saves and stops
  slots: null  # jobs of a sweep at once; null is as many as the GPUs hold, or 1 on a CPU
logger: {}

hydra:
  run:
    dir: runs/${new_folder:}
  sweep:
    dir: sweeps/${new_folder:}
    subdir: ${job_folder:}
  output_subdir: null
