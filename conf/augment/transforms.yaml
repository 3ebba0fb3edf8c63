# Any list of torchvision v2 transforms, run on each record.
_target_: evenstep.augment.Transforms
train:
  - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
  - {_target_: torchvision.transforms.v2.TrivialAugmentWide}
val: []
masks: true  # an array of the image's height and width moves with it
mean: ${dataset.mean}
std: ${dataset.std}
when: {_target_: evenstep.augment.When, start: null, until: null, off_for_last: null, ramp: null}
