_target_: toys.learning.PerToken
