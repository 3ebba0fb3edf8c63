# @package _global_
# For a debugger: one process, no workers, no compilation.
compile: false
launch:
  nproc: 1
  max_restarts: 0
loader:
  workers: 0
