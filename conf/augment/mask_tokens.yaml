# For a masked language model: hides some tokens of each text, and makes them its labels.
_target_: evenstep_lab.own_loss.MaskTokens
tokenizer: ${dataset.tokenizer}
probability: 0.15
