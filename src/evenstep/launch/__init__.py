"""Runs a job in this process or through torchrun, and shows how it failed."""
