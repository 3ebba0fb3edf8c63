# Items reach the model just as the dataset returns them.
_target_: evenstep.augment.Augment
