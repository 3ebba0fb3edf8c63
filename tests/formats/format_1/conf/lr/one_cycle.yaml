# Rises for a third of the run and then falls: for short runs at a high rate.
_target_: evenstep.clock.OneCycle
warmup: 30%
initial: 0.04  # as shares of the peak
final: 0.0
