# CIFAR-100: downloaded to `root`, or read from the unpacked archive in it.
defaults:
  - override /augment@_global_.augment: crop_flip
root: data
download: true
train:
  _target_: evenstep_lab.datasets.cifar100
  root: ${dataset.root}
  download: ${dataset.download}
  split: train
test:
  _target_: evenstep_lab.datasets.cifar100
  root: ${dataset.root}
  download: ${dataset.download}
  split: test
mean: ${pretrained:mean,[0.5071, 0.4865, 0.4409]}
std: ${pretrained:std,[0.2673, 0.2564, 0.2762]}
