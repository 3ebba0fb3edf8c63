# Your images, a folder for each class: under `root`, or under its train/ and val/.
defaults:
  - override /augment@_global_.augment: imagenet
root: null
skip_unreadable: false
train: &split
  _target_: evenstep.sources.image_folder
  root: ${dataset.root}
  skip_unreadable: ${dataset.skip_unreadable}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
