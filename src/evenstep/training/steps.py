"""The stream, the clock and exact resume for a loop of your own. Needs no Hydra."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import distributed as dist

from evenstep.augment import Augment
from evenstep.clock import Plan, Schedule
from evenstep.clock.durations import parse_duration
from evenstep.clock.plan import Event, make_event
from evenstep.clock.ruler import LastBatch
from evenstep.errors import UserError
from evenstep.keys import seed_globals
from evenstep.loaders import auto
from evenstep.loaders.feed import Feed, Loader
from evenstep.samplers import Sequential, Shuffle
from evenstep.samplers.slicing import Slicing
from evenstep.samplers.stream import ENDLESS, Sampler, Stream
from evenstep.sources.fingerprint import fingerprint
from evenstep.sources.splits import checked, is_iterable, length_of

_FORMAT = 1


class Steps:
    """Iterates once over a whole run, and gives this rank's share of each step's batch.

    Before each batch it keys the global generators on the batch's position, so that dropout
    repeats after a resume. It takes the rank from `torch.distributed`, if that is initialized.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        length: str,
        *,
        seed: int = 0,
        records_per_epoch: int | None = None,
        last_batch: LastBatch = "carry",
        sampler: Sampler | None = None,
        augment: Augment | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        loader: Callable[..., Loader] = auto,
        workers: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        epoch = (
            length_of(checked("train", dataset)) if records_per_epoch is None else records_per_epoch
        )
        kind: Any = "by_batches" if epoch is None else "by_records"
        schedule = Schedule(kind, length, last_batch=last_batch, records_per_epoch=epoch)
        self.plan: Plan = schedule.resolve(batch_size, None)
        self.step = 0  # the number of batches handed out, so that of the latest

        buffer = None
        if is_iterable(dataset):
            if not isinstance(sampler, Shuffle | Sequential | None):
                raise UserError(
                    "an iterable dataset takes only the samplers Shuffle and Sequential."
                )
            buffer = getattr(sampler or Shuffle(1, seed), "buffer", None)
            sampler = Sequential(ENDLESS)
        sampler = Shuffle(len(dataset), seed) if sampler is None else sampler
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        slicing = Slicing(ranks, None, getattr(sampler, "group_size", 1))
        slicing.check(self.plan.ruler, getattr(sampler, "pattern_size", 1))
        if any([] in slicing.sizes(size) for size in self.plan.ruler.batch_sizes):
            raise UserError(
                f"a batch of {self.plan.ruler.batch_sizes[-1]} leaves one of {ranks} ranks with "
                'nothing.\nRaise batch_size, or use last_batch="carry".'
            )
        self._stream = Stream(self.plan, sampler, slicing, rank)
        self._feed = Feed(
            dataset,
            seed,
            augment or Augment(),
            collate,
            True,
            torch.device(device),
            buffer,
            batch_size,
        )
        self._loader: Any = loader(self._feed, workers=workers)
        self._identity = fingerprint(dataset, sampler) | {"seed": seed, **asdict(self.plan.ruler)}
        self._events: dict[str, Event] = {}
        self._own_records = 0

    def __len__(self) -> int:
        return self.plan.total_steps

    def __iter__(self) -> Iterator[Any]:
        loaded = self._loader.batches(self._stream.micro_batches(self.step))
        try:
            for micro_batch, batch in loaded:
                self.step, self._own_records = self.step + 1, len(micro_batch.positions)
                seed_globals(
                    self._feed.seed, "forward", micro_batch.positions.start, self._feed.device
                )
                yield batch
        finally:
            loaded.close()
            self._loader.close()

    @property
    def epoch(self) -> float | None:
        return self.plan.ruler.epoch_after(self.step)

    @property
    def loss_scale(self) -> float:
        """Times a rank's mean loss, it makes DDP's gradient exact where the shares are uneven."""
        everyones = len(self.plan.ruler.positions(self.step))
        return self._own_records * self._stream.slicing.world_size / everyones

    def every(self, duration: str) -> bool:
        """Whether the latest step reached a multiple of the duration, or the run's end."""
        if duration not in self._events:
            every = parse_duration("every", duration)
            self._events[duration] = make_event(every, self.plan.ruler, self.plan.total_steps)
        return self._events[duration].fires_at(self.step)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank, and good for any number of them."""
        bookmark = getattr(self._loader, "bookmark", None)
        return {
            "format": _FORMAT,
            "step": self.step,
            "stream": self._identity,
            "bookmark": bookmark,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise UserError("this state was saved by a newer evenstep. Upgrade it.")
        for name, saved in state["stream"].items():
            if saved != (now := self._identity.get(name)):
                raise UserError(
                    f"the state is of another stream: its {name} is {saved}, not {now}."
                )
        self.step = state["step"]
        if state["bookmark"] is not None:
            self._loader.bookmark = state["bookmark"]
