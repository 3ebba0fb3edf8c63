# Small images that overfit under crop_flip: it adds a black square. Its code is in the lab.
defaults: [crop_flip, _self_]
_target_: evenstep_lab.augment.Cutout
size: 8
