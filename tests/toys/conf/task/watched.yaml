_target_: toys.learning.Watched
seen: null
pause: 0.0
