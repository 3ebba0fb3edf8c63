# An encoder and a decoder, on dataset.target_column. Validation generates each text.
_target_: evenstep_lab.own_loss.Seq2Seq
tokenizer: ${dataset.tokenizer}
new_tokens: 64
shown: 32  # texts in the table val/samples
