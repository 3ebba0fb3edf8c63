# @package _global_
# Long runs that overfit: blends pairs of small images, on top of crop_flip.
defaults:
  - crop_flip@augment.base
  - _self_
micro_batch_size: 24  # pairs come from one micro-batch, so this keeps them apart from the ranks
augment:
  _target_: evenstep.augment.Mix
  num_classes: ${data:num_classes}
  mixup_alpha: 0.2
  cutmix_alpha: 0.0
  probability: 1.0
  when: {_target_: evenstep.augment.When, start: null, until: null, off_for_last: null, ramp: null}
