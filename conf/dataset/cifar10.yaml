# CIFAR-10: downloaded to `root`, or read from the unpacked archive in it.
defaults:
  - override /augment@_global_.augment: crop_flip
root: data
download: true
train:
  _target_: evenstep_lab.datasets.cifar10
  root: ${dataset.root}
  download: ${dataset.download}
  split: train
test:
  _target_: evenstep_lab.datasets.cifar10
  root: ${dataset.root}
  download: ${dataset.download}
  split: test
mean: ${pretrained:mean,[0.4914, 0.4822, 0.4465]}
std: ${pretrained:std,[0.247, 0.2435, 0.2616]}
