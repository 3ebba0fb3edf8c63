"""Imported once by the process that a sweep's jobs fork from, so that no job pays for it."""

import torch

import evenstep.commands.sweeping.slots  # noqa: F401

# An optimizer imports torch's compiler when it is first used, which takes seconds.
torch.optim.SGD([torch.nn.Parameter(torch.empty(0))]).step()
