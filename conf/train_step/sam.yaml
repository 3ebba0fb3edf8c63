# Sharpness-aware minimization: two backward passes a step, for flatter minima.
_target_: evenstep_lab.sam.SAM
rho: 0.05
