# Small images that overfit under crop_flip: also blacks out a random square.
defaults: [crop_flip, _self_]
_target_: evenstep_lab.augment.Cutout
size: 8
