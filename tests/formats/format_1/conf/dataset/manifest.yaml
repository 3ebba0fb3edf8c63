# Your images, listed in a CSV or TSV of path, label and optionally weight and split.
defaults:
  - override /augment@_global_.augment: imagenet
root: null
file: null
skip_unreadable: false
train: &split
  _target_: evenstep.sources.manifest
  root: ${dataset.root}
  file: ${dataset.file}
  skip_unreadable: ${dataset.skip_unreadable}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
