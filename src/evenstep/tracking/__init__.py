"""Where a run's numbers go: its folder, the console, wandb, TensorBoard and reports."""
