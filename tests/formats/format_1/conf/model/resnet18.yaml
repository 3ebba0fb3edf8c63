# ResNet-18 for images of about 32x32, as in CIFAR.
_target_: evenstep_lab.models.small_resnet18
num_classes: ${data:num_classes}
channels: ${data:channels}
