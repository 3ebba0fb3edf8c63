# A bundled sample of Fashion-MNIST, 5,000 training and 1,000 test images: no download.
defaults:
  - override /augment@_global_.augment: nudge_flip
train: {_target_: evenstep_lab.datasets.fashion_sample, split: train}
test: {_target_: evenstep_lab.datasets.fashion_sample, split: test}
mean: ${pretrained:mean,[0.286]}
std: ${pretrained:std,[0.353]}
