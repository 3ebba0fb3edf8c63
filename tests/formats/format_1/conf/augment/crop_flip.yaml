# Small images of one size: pad-4 crop, flip, normalize.
_target_: evenstep.augment.CropFlip
padding: 4
flip: true
mean: ${dataset.mean}
std: ${dataset.std}
when: {_target_: evenstep.augment.When, start: null, until: null, off_for_last: null, ramp: null}
