# Photos of any size: random resized crop to 224, flip, normalize.
_target_: evenstep.augment.ResizedCrop
size: 224
scale: [0.08, 1.0]
flip: true
val_crop: 0.875
start_size: null  # set it, and the images grow from there to `size`
full_size_at: 75%
mean: ${dataset.mean}
std: ${dataset.std}
when: {_target_: evenstep.augment.When, start: null, until: null, off_for_last: null, ramp: null}
