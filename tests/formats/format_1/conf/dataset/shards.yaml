# Your images, in WebDataset-style tar files under `root`.
defaults:
  - override /augment@_global_.augment: imagenet
root: null
skip_unreadable: false
train: &split
  _target_: evenstep.sources.tar_shards
  root: ${dataset.root}
  skip_unreadable: ${dataset.skip_unreadable}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
