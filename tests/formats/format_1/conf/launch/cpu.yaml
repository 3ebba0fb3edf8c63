# Stays on the CPU although there are GPUs.
device: cpu
