# A multilayer perceptron, for dataset=table.
_target_: evenstep_lab.tabular.MLP
num_features: ${data:num_features}
num_classes: ${data:num_classes}
target_scale: ${data:target_scale}  # the mean and std of a number to predict
width: 128
depth: 2
dropout: 0.1
