# Warms up, then falls smoothly to nothing as the run ends.
_target_: evenstep.clock.Cosine
warmup: 5%
final: 0.0  # as a share of the peak
