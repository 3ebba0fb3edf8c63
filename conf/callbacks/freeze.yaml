# Freezes modules for a part of the run. Set callbacks.freeze.modules.
freeze:
  _target_: evenstep.callbacks.Freeze
  modules: []
  start: null
  until: 20%  # null is the run's end
  eval_mode: true  # BatchNorm's statistics stay too
