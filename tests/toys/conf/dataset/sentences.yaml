train: {_target_: toys.data.Sentences}
val: {_target_: toys.data.Sentences}
collate: {_target_: toys.data.padded}
