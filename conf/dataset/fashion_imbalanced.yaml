# To compare samplers: a long-tailed version of the Fashion-MNIST sample.
defaults:
  - override /augment@_global_.augment: nudge_flip
train: {_target_: evenstep_lab.datasets.fashion_imbalanced, rarest: 0.02}
test: {_target_: evenstep_lab.datasets.fashion_sample, split: test}
mean: ${pretrained:mean,[0.286]}
std: ${pretrained:std,[0.353]}
