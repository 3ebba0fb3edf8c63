# Drops when best.metric stops improving. The only curve that depends on the scores.
_target_: evenstep.clock.Plateau
warmup: null
factor: 0.1
patience: 2  # validations without an improvement
threshold: 1e-4
cooldown: 0
final: 0.0
