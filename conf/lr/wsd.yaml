# Warm-up, stable, decay. A run that is made longer before its decay loses nothing.
_target_: evenstep.clock.WSD
warmup: 5%
decay: 20%
final: 0.0
shape: linear  # or cosine, sqrt
