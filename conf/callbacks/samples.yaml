# Pictures of what the model does, in the run's media/ folder and its report.
samples:
  _target_: evenstep.callbacks.Samples
  every: null  # a duration; null is whenever the schedule validates
  ema: true  # use the averaged weights, if there are any
