# Images of one size, scaled and normalized, with nothing random.
_target_: evenstep.augment.Normalize
mean: ${dataset.mean}
std: ${dataset.std}
