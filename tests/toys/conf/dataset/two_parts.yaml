train:
  _target_: evenstep.sources.Parts
  big: {_target_: toys.data.Points, size: 30}
  small: {_target_: toys.data.Points, size: 6}
