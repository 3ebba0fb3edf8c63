# @package _global_
defaults:
  - override /dataset: points
  - override /model: net
  - override /task: watched
batch_size: 8
launch: {device: cpu}
loader: {workers: 0}
schedule: {length: 12batches, log_every: 1batch}
