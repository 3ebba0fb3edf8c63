# Your arrays: train.npz and val.npz with x and y, or train_x.npy and so on.
root: null
train: &split
  _target_: evenstep.sources.array_files
  root: ${dataset.root}
  split: train
val: {<<: *split, split: val}
test: {<<: *split, split: test}
