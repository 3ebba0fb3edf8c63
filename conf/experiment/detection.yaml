# @package _global_
# Finds the garments in scenes made from the bundled sample. Needs the `detection` extra.
defaults:
  - override /dataset: null
  - override /augment: transforms
  - override /model: null
  - override /task: null
  - override /optimizer: adamw
  - override /callbacks: samples
dataset:
  train: {_target_: evenstep_lab.detection.BoxScenes, split: fit, size: 8000}
  val: {_target_: evenstep_lab.detection.BoxScenes, split: val, size: 400}
  test: {_target_: evenstep_lab.detection.BoxScenes, split: test, size: 400}
  collate: {_target_: evenstep_lab.detection.collate}
  mean: [0.2]
  std: [0.25]
augment:
  train:
    - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
model: {_target_: evenstep_lab.detection.tiny_fcos, num_classes: "${data:num_classes}", width: 16}
task: {_target_: evenstep_lab.detection.Detection, threshold: 0.5}
batch_size: 32
micro_batch_size: 16
optimizer:
  lr: 4e-3
loader:
  workers: 0
schedule:
  length: 4epochs
launch:
  nproc: 1
