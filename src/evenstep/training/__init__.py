"""The loop, and what it calls on: the learner, validation, checkpoints, signals and ranks."""
