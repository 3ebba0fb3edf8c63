# Any number of labels for each input: binary cross-entropy, and F1.
_target_: evenstep_lab.numeric_tasks.MultiLabel
threshold: 0.5
