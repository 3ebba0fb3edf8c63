# The sample with a long tail, each class rarer than the last: to compare samplers on.
defaults:
  - override /augment@_global_.augment: nudge_flip
train: {_target_: evenstep_lab.datasets.fashion_imbalanced, rarest: 0.02}
test: {_target_: evenstep_lab.datasets.fashion_sample, split: test}
mean: [0.286]
std: [0.353]
