# Your images, in WebDataset-style tar files under `root`.
defaults:
  - override /augment@_global_.augment: imagenet
root: null
skip_unreadable: false
splits: null  # each split's shards, as in {train: a-*.tar, val: b-*.tar}
image_member: null  # such as rgb.png
label_member: null  # such as cls
label_field: null  # in a JSON member
cache_gb: null  # for a root such as s3://bucket/data: keep so much of it on this disk
train: &split
  _target_: evenstep.sources.tar_shards
  root: ${dataset.root}
  skip_unreadable: ${dataset.skip_unreadable}
  splits: ${dataset.splits}
  image_member: ${dataset.image_member}
  label_member: ${dataset.label_member}
  label_field: ${dataset.label_field}
  cache_gb: ${dataset.cache_gb}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
