# Imbalanced classes: each is drawn equally often.
_target_: evenstep.samplers.Balanced
exponent: 1.0  # 1 is uniform over classes, 0 is their natural share
