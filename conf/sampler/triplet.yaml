# Metric learning: (anchor, positive, negative) triplets.
_target_: evenstep.samplers.Triplet
