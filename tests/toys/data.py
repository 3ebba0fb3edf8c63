import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, Sampler, get_worker_info


def point(record, noise=0.0):
    """Its input starts with its own number, so that a task can tell what it was given."""
    label = record % 4
    return torch.tensor([record, noise, label - 1.5, np.sin(record)], dtype=torch.float32), label


class Points:
    def __init__(self, size, noisy=False, trouble=None, at=None, reads=None):
        self.targets = [record % 4 for record in range(size)]
        self.noisy, self.trouble, self.at, self.reads = noisy, trouble, at, reads

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, record):
        if self.reads:
            with Path(self.reads).open("a") as file:
                print(record, file=file)
        if record == self.at and self.trouble == "raise":
            raise KeyError("no such thing")
        if record == self.at and self.trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        noise = random.random() + np.random.rand() + torch.rand(()).item() if self.noisy else 0.0
        return point(record, np.nan if record == self.at else noise)


def as_arrays(size):
    from evenstep.sources import ArrayDataset

    return ArrayDataset(torch.stack([point(n)[0] for n in range(size)]), np.arange(size) % 4)


class Flow(IterableDataset):
    def __init__(self, size, splits_itself=False, by_rank=False):
        self.size, self.splits_itself, self.by_rank = size, splits_itself, by_rank

    def __iter__(self):
        records = range(self.size)
        if self.splits_itself and (worker := get_worker_info()):
            records = records[worker.id :: worker.num_workers]
        if self.by_rank:
            records = records[int(os.getenv("RANK", "0")) :: int(os.getenv("WORLD_SIZE", "1"))]
        return map(point, records)


class Sharded(IterableDataset):
    """Offers shards and a state, as Hugging Face's streaming datasets do."""

    def __init__(self, sizes, first=0, reads=None):
        self.sizes, self.first, self.reads = sizes, first, reads
        self.num_shards, self.done = len(sizes), 0

    def shard(self, num_shards, index):
        return Sharded([self.sizes[index]], sum(self.sizes[:index]), self.reads)

    def __iter__(self):
        source = Points(0, reads=self.reads)
        while self.done < sum(self.sizes):
            self.done += 1
            yield source[self.first + self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Sentences:
    def __len__(self):
        return 30

    def __getitem__(self, record):
        return {"tokens": (torch.arange(2 + record % 7) * record) % 9 + 1, "name": f"s{record}"}


def padded(items):
    tokens = pad_sequence([item["tokens"] for item in items], batch_first=True)
    return {"tokens": tokens, "names": [item["name"] for item in items]}


class Endless(Sampler):
    def __init__(self, data_source):
        self.size = len(data_source)

    def __iter__(self):
        while True:
            yield random.randrange(self.size)
