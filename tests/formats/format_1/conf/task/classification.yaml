# (input, label) pairs: cross-entropy, and accuracy.
_target_: evenstep_lab.tasks.Classification
label_smoothing: 0.0
