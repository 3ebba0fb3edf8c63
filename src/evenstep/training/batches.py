"""Hands the loader's micro-batches to the trainer, and times how long it waits for them."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from evenstep.loaders.base import Loaded, Loader
from evenstep.samplers.stream import Stream
from evenstep.training.step import StepBatch


class Batches:
    def __init__(
        self,
        stream: Stream,
        loader: Loader,
        device: torch.device,
        on_first: Callable[[Any], None] | None = None,
    ) -> None:
        """`on_first` is called with the first micro-batch."""
        self.stream, self.loader, self.on_gpu = stream, loader, device.type == "cuda"
        self._source = self._read(0)
        self.on_first = on_first
        self._waited = 0.0
        self._gaps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._counts = {
            size: tuple(map(len, stream.slicing.sizes(size)))
            for size in stream.plan.ruler.batch_sizes
        }

    def start(self, after_step: int) -> None:
        self._source = self._read(after_step)

    def of_step(self, step: int, next_log: int) -> StepBatch:
        """It must be the next one."""
        records = len(self.stream.plan.ruler.positions(step))
        return StepBatch(step, self, self._counts[records], records, next_log)

    def __iter__(self) -> Iterator[Loaded]:
        return self

    def __next__(self) -> Loaded:
        if self.on_gpu:
            return self._next_on_gpu()
        start = time.perf_counter()
        loaded = next(self._source)
        self._waited += time.perf_counter() - start
        return loaded

    def take_seconds_waited(self) -> float:
        self._add_finished_gaps()
        waited, self._waited = self._waited, 0.0
        return waited

    def close(self) -> None:
        self._source.close()
        self.loader.close()

    def _read(self, after_step: int) -> Generator[Loaded, None, None]:
        source = iter(self.loader.batches(self.stream.micro_batches(after_step)))
        if self.on_first is not None and (first := next(source, None)) is not None:
            self.on_first(first[1])
            yield first
        yield from source

    def _next_on_gpu(self) -> Loaded:
        # The host runs ahead of the GPU, so its own wait says little. Two events in the GPU's
        # queue time how long the GPU itself went without the model's work.
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record()
        loaded = next(self._source)
        after.record()
        self._gaps.append((before, after))
        self._add_finished_gaps()
        return loaded

    def _add_finished_gaps(self) -> None:
        while self._gaps and self._gaps[0][1].query():
            before, after = self._gaps.pop(0)
            self._waited += before.elapsed_time(after) / 1000
