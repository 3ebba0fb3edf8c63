# Linear warm-up, then cosine decay to zero at the end of the run.
_target_: evenstep.clock.Cosine
warmup: 5%
final: 0.0  # as a fraction of the peak LR
