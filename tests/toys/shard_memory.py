"""Saves 192 MiB a rank as `Saver` does, and writes down the peak memory as a multiple of that."""

import resource
from pathlib import Path

import torch
from torch.distributed import tensor

from evenstep.checkpoints.saving import on_host
from evenstep.checkpoints.shard_files import ShardFolder
from evenstep.distributed.fsdp import make_mesh
from evenstep.distributed.ranks import Joining, join, torchrun_store

ranks = join(Joining(), torchrun_store())
mesh = make_mesh(ranks, 2)


def peak_after_saving(name, state):
    written = ShardFolder(Path(name)).write(on_host(state, always_copy=True), ranks)
    if written:
        assert ShardFolder(Path(name)).attach(written)["0"].read().eq(1).all()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def weights(count, rows):
    layout = {"device_mesh": mesh, "placements": [tensor.Shard(0)]}
    return {str(n): tensor.ones(rows, 1024, **layout) for n in range(count)}


large = weights(48, 2048)
before = peak_after_saving("small", weights(1, 2))
Path(f"peak.{ranks.rank}").write_text(str((peak_after_saving("large", large) - before) / 192))
torch.distributed.destroy_process_group()
