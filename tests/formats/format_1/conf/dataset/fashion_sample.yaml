# The 5,000 and 1,000 Fashion-MNIST images that ship here: no download.
defaults:
  - override /augment@_global_.augment: nudge_flip
train: {_target_: evenstep_lab.datasets.fashion_sample, split: train}
test: {_target_: evenstep_lab.datasets.fashion_sample, split: test}
mean: [0.286]
std: [0.353]
