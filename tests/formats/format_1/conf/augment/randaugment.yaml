# RandAugment whose strength grows over the first half of the run.
defaults: [transforms, _self_]
train:
  - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
  - _target_: evenstep.augment.Ramp
    transform: {_target_: torchvision.transforms.v2.RandAugment, _partial_: true}
    argument: magnitude
    start: 0
    end: 9
    over: 50%
