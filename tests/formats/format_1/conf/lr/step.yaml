# Drops by a factor at each milestone, as in the classic ResNet recipes.
_target_: evenstep.clock.Step
warmup: null
milestones: [50%, 75%]
factor: 0.1
