# Small images that are centred, as in Fashion-MNIST: crop_flip with 1 pixel of padding.
defaults: [crop_flip, _self_]
padding: 1
