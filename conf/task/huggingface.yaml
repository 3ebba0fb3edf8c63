# Any transformers model that computes its own loss from the batch's labels.
_target_: evenstep_lab.own_loss.OwnLoss
