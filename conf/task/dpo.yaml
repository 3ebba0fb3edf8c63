# @package _global_
# Direct preference optimization, against the model that the run starts from.
task:
  _target_: evenstep_lab.dpo.DPO
  beta: 0.1
keep_in_eval: [""]  # the whole model: with dropout it would differ from its reference at once
