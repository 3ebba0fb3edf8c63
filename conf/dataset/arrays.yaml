# Your arrays: train.npz and val.npz with x and y, train_x.npy and so on, or one .npz of all splits.
root: null
splits: null  # each split's inputs and labels, as in {train: [arr_0, arr_1]}
label_type: null  # class or number
train: &split
  _target_: evenstep.sources.array_files
  root: ${dataset.root}
  splits: ${dataset.splits}
  label_type: ${dataset.label_type}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
