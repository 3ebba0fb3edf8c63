# Your images, listed in a CSV, TSV or JSON Lines table of path, label and optionally weight and split.
defaults:
  - override /augment@_global_.augment: imagenet
root: null
file: null
skip_unreadable: false
splits: null  # each split's table, as in {train: a.csv, val: b.csv}
encoding: null  # such as cp1251
header: null  # the headings of a table that has none
path_column: null
label_column: null  # a heading, or a list of them
weight_column: null
split_column: null
label_type: null  # class, number or multi_label
label_separator: null
image_dir: null  # the folder that the paths start from
extension: null  # for paths that lack it
cache_gb: null  # for a root such as s3://bucket/data: keep so much of it on this disk
group_column: null  # rows with one value of it, such as a patient, stay on one side of a holdout
delimiter: null  # one character, or tab
train: &split
  _target_: evenstep.sources.manifest
  root: ${dataset.root}
  file: ${dataset.file}
  skip_unreadable: ${dataset.skip_unreadable}
  splits: ${dataset.splits}
  encoding: ${dataset.encoding}
  header: ${dataset.header}
  path_column: ${dataset.path_column}
  label_column: ${dataset.label_column}
  weight_column: ${dataset.weight_column}
  split_column: ${dataset.split_column}
  label_type: ${dataset.label_type}
  label_separator: ${dataset.label_separator}
  image_dir: ${dataset.image_dir}
  extension: ${dataset.extension}
  cache_gb: ${dataset.cache_gb}
  group_column: ${dataset.group_column}
  delimiter: ${dataset.delimiter}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
