# Any timm model, pretrained by default. Needs the `timm` extra.
_target_: evenstep_lab.models.timm_model
name: resnet18.a1_in1k
pretrained: true
num_classes: ${data:num_classes}
channels: ${data:channels}
classes: ${data:classes}  # a trained head with these labels is put in their order
