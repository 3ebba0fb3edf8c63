# Trains on the CPU even if there are GPUs.
device: cpu
