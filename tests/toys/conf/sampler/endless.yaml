_target_: toys.data.Endless
