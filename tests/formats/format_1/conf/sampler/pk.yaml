# Metric learning: every batch is P labels with k records each.
_target_: evenstep.samplers.PK
k: 8
