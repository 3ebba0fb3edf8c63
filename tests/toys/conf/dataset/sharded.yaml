train: {_target_: toys.data.Sharded, sizes: [3, 5, 50]}
val: {_target_: toys.data.Sharded, sizes: [1, 10]}
