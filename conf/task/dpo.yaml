# Direct preference optimization, against the model that the run starts from.
_target_: evenstep_lab.dpo.DPO
beta: 0.1
