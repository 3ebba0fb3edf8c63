# Classifies texts with a transformers model.
_target_: evenstep_lab.huggingface.SequenceClassification
label_smoothing: 0.0
