# Logs the peak memory of the GPU and of the process.
memory:
  _target_: evenstep.callbacks.DeviceMemory
