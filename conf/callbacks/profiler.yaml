# A torch.profiler trace of a few steps.
profiler:
  _target_: evenstep.callbacks.Profiler
  skip: 10
  steps: 5
  with_stack: false
