# Adds Weights & Biases. With no key or no network it logs offline.
wandb:
  _target_: evenstep.tracking.wandb_logger.Wandb
  project: ${oc.env:WANDB_PROJECT,evenstep}
  entity: null
  name: null  # null is the run's overrides
  group: null  # null is the sweep's folder
  tags: null
  mode: null  # online or offline; null follows WANDB_MODE
  axis: records  # or step, epoch
  timeout: 30  # seconds to connect, and to upload at the end
