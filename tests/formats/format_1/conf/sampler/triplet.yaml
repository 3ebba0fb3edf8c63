# Metric learning: anchor, positive, negative, and again.
_target_: evenstep.samplers.Triplet
