import multiprocessing
import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from evenstep import Steps, UserError
from evenstep.loaders import in_workers
from evenstep.samplers import Sequential
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.index import Texts, pack
from toys.data import Points


def stream(dataset, workers, **options):
    return torch.cat(
        [inputs for inputs, _ in Steps(dataset, 5, "2epochs", workers=workers, **options)]
    )


def test_noise_is_the_same_for_any_workers_and_differs_between_visits():
    none, one, two = (stream(Points(10, noisy=True), workers) for workers in range(3))
    assert torch.equal(none, one) and torch.equal(none, two)
    assert len(set(none[:, 1].tolist())) == 20


def test_four_short_epochs_are_one_pass_and_their_length_does_not_change_the_order():
    def order(epoch, prefetch):
        def loader(feed, workers):
            return in_workers(feed, workers=1, prefetch=prefetch)

        steps = Steps(Points(100), 5, "200records", records_per_epoch=epoch, loader=loader)
        return torch.cat([inputs[:, 0] for inputs, _ in steps]).tolist()

    records = order(25, 1)
    assert sorted(records[:100]) == sorted(records[100:]) == list(range(100))
    assert records[:100] != records[100:] and records == order(70, 30)


class Pids(Points):
    def __getitem__(self, record):
        return os.getpid(), 0


def test_workers_live_for_the_whole_run_and_end_with_it():
    before = set(multiprocessing.active_children())
    assert len(set(stream(Pids(10), 2).tolist())) == 2
    assert set(multiprocessing.active_children()) == before


class Cramped(Points):
    def __getitem__(self, record):
        # Shared memory is a file, so this makes it as small as a container's can be.
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        return torch.zeros(10_000), 0


def test_too_little_shared_memory_is_said_to_be_that():
    with pytest.raises(UserError, match="ran out of shared memory"):
        stream(Cramped(10), 1)


class OwnMemory(ImageFiles):
    """Touches the names of 500 paths, and returns the megabytes that this process has copied."""

    def __len__(self):
        return 2000

    def __getitem__(self, record):
        assert all(self.names[row] for row in range(500 * record, 500 * record + 500, 10))
        lines = (
            Path("/proc/self/smaps_rollup").read_text().splitlines() if record % 500 == 0 else []
        )
        return next(
            (int(line.split()[1]) / 1024 for line in lines if "Private_Dirty" in line), 0.0
        ), 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_workers_memory_does_not_grow_with_passes_over_a_million_paths():
    names = Texts(pack(f"some/rather/long/class/folder/image_{n:012}.jpg" for n in range(10**6)))
    dataset = OwnMemory(Path(), names, np.zeros(2000, np.int64), ["one"])
    steps = Steps(dataset, 100, "3epochs", sampler=Sequential(2000), workers=1)
    megabytes = [each for sizes, _ in steps for each in sizes.tolist() if each]
    assert len(megabytes) == 12 and megabytes[-1] - megabytes[1] < 25  # a list would add 80
