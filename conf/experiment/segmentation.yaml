# @package _global_
# Labels each pixel of scenes made from the bundled sample. The masks move with the images.
defaults:
  - override /dataset: null
  - override /augment: transforms
  - override /model: null
  - override /task: null
  - override /optimizer: adamw
  - override /callbacks: samples
dataset:
  train: {_target_: evenstep_lab.scenes.Scenes, split: fit, size: 7200}
  val: {_target_: evenstep_lab.scenes.Scenes, split: val, size: 400}
  test: {_target_: evenstep_lab.scenes.Scenes, split: test, size: 400}
  mean: [0.2]
  std: [0.25]
augment:
  train:
    - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
    - {_target_: torchvision.transforms.v2.RandomCrop, size: 64, padding: 4}
model: {_target_: evenstep_lab.segmentation.Segmenter, num_classes: "${data:num_classes}", width: 16}
task: {_target_: evenstep_lab.segmentation.Segmentation}
batch_size: 32
micro_batch_size: 16
optimizer:
  lr: 6e-3
loader:
  workers: 0
schedule:
  length: 4epochs
launch:
  nproc: 1
