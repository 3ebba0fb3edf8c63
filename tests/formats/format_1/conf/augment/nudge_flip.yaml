# Small images that are centred, as in Fashion-MNIST: crop_flip, moved by one pixel at most.
defaults: [crop_flip, _self_]
padding: 1
