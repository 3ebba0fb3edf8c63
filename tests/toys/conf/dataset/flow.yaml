train: {_target_: toys.data.Flow, size: 30, splits_itself: false, by_rank: false}
val: {_target_: toys.data.Flow, size: 11}
