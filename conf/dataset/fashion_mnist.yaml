# All of Fashion-MNIST: downloaded to `root`, or read from the four idx files in it.
defaults:
  - override /augment@_global_.augment: nudge_flip
root: data
download: true
train:
  _target_: evenstep_lab.datasets.fashion_mnist
  root: ${dataset.root}
  download: ${dataset.download}
  split: train
test:
  _target_: evenstep_lab.datasets.fashion_mnist
  root: ${dataset.root}
  download: ${dataset.download}
  split: test
mean: ${pretrained:mean,[0.286]}
std: ${pretrained:std,[0.353]}
