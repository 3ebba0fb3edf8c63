# Photos, as current recipes have them: imagenet, then TrivialAugmentWide and random erasing.
defaults: [imagenet, _self_]
policy: trivial_wide
erasing: 0.1
