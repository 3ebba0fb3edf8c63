train: {_target_: toys.data.as_arrays, size: 36}
