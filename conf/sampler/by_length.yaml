# Batches of records of about one length, for less padding. The dataset needs `lengths`.
_target_: evenstep.samplers.ByLength
window: 50  # batches that are sorted together
