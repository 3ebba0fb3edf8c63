# Five convolutions: trains on small images in seconds, on a CPU.
_target_: evenstep_lab.models.SmallCNN
num_classes: ${data:num_classes}
channels: ${data:channels}
width: 16
dropout: 0.0
