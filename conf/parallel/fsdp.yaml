# FSDP2: each rank holds a slice of the weights, the gradients and the optimizer's state.
kind: fsdp
