train: {_target_: toys.data.Points, size: 36, noisy: true}
val: {_target_: toys.data.Points, size: 11}
