# Any torchvision classifier, by name.
_target_: evenstep_lab.models.torchvision_model
name: resnet50
weights: null  # DEFAULT downloads pretrained ones
num_classes: ${data:num_classes}
