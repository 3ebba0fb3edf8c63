# Adds TensorBoard. Needs the `tensorboard` extra. For both: 'logger=[wandb,tensorboard]'.
tensorboard:
  _target_: evenstep.tracking.tensorboard_logger.TensorBoard
  axis: records  # or step
