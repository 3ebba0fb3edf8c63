# Photos of any size: random resized crop to 224, flip, normalize.
_target_: evenstep.augment.ResizedCrop
size: ${pretrained:size,224}  # a pretrained model's own, or else 224
interpolation: ${pretrained:interpolation,bilinear}
scale: [0.08, 1.0]
flip: true
val_crop: ${pretrained:val_crop,0.875}
val_mode: ${pretrained:val_mode,center}  # or squash
policy: null  # or trivial_wide, randaugment
policy_ops: 2  # for randaugment, as is the next
policy_magnitude: 9
policy_interpolation: nearest
erasing: 0.0  # the probability of random erasing
start_size: null  # progressive resizing: images grow from this size to `size`
full_size_at: 75%
mean: ${dataset.mean}
std: ${dataset.std}
when: {_target_: evenstep.augment.When, start: null, until: null, off_for_last: null, ramp: null}
