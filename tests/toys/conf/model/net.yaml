_target_: toys.learning.Net
noisy: false
