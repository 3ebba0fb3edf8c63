# @package _global_
# Like mixup, but pastes a box from one small image into another.
defaults: [mixup, _self_]
augment:
  mixup_alpha: 0.0
  cutmix_alpha: 1.0
