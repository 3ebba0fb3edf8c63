# Your images, a folder for each class: under `root`, or under its train/ and val/.
defaults:
  - override /augment@_global_.augment: imagenet
root: null
skip_unreadable: false
splits: null  # each split's folder, as in {train: seg_train, val: seg_test}
top_level_classes: null  # true if the folders are the classes, whatever they look like
train: &split
  _target_: evenstep.sources.image_folder
  root: ${dataset.root}
  skip_unreadable: ${dataset.skip_unreadable}
  splits: ${dataset.splits}
  top_level_classes: ${dataset.top_level_classes}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
