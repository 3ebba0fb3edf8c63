# Your arrays: train.npz and val.npz with x and y, train_x.npy and so on, or one .npz of all splits.
root: null
splits: null  # each split's inputs and labels, as in {train: [arr_0, arr_1]}
label_type: null  # class or number
split_column: null  # the array that names each record's split; null is `split`
group_column: null  # the array of groups, each of which stays on one side of a holdout
train: &split
  _target_: evenstep.sources.array_files
  root: ${dataset.root}
  splits: ${dataset.splits}
  label_type: ${dataset.label_type}
  split_column: ${dataset.split_column}
  group_column: ${dataset.group_column}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
