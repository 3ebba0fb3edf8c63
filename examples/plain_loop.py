"""A plain PyTorch loop on evenstep's stream. Stop it at any time, and run it again.

python examples/plain_loop.py [LENGTH]
torchrun --standalone --nproc-per-node 2 examples/plain_loop.py [LENGTH]
"""

import os
import sys
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn

from evenstep import Steps
from evenstep.augment import CropFlip

from evenstep_lab.datasets import fashion_sample
from evenstep_lab.models import SmallCNN

if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = SmallCNN(num_classes=10, channels=1, dropout=0.1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
length = sys.argv[1] if sys.argv[1:] else "2epochs"
steps = Steps(fashion_sample("train"), batch_size=48, length=length, augment=CropFlip())

parts, saved = {"model": model, "optimizer": optimizer, "steps": steps}, Path("plain_loop.pt")
if saved.exists():
    for name, state in torch.load(saved, weights_only=True).items():
        parts[name].load_state_dict(state)

forward = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
for images, labels in steps:
    loss = nn.functional.cross_entropy(forward(images), labels)
    optimizer.zero_grad()
    (loss * steps.loss_scale).backward()
    optimizer.step()
    if steps.every("0.5epochs") and os.environ.get("RANK", "0") == "0":
        print(f"step {steps.step}, epoch {steps.epoch:.2f}, loss {loss.item():.3f}")
        torch.save({name: part.state_dict() for name, part in parts.items()}, "plain_loop.tmp")
        Path("plain_loop.tmp").replace(saved)

if dist.is_initialized():
    dist.destroy_process_group()
