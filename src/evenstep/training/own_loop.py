"""The stream, the clock and exact resume for a loop of your own. Needs no Hydra."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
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
from evenstep.interfaces import with_defaults
from evenstep.loaders import Feed, Loader, auto
from evenstep.rng import preserved_generators, seed_globals
from evenstep.samplers import Sampler, Shuffle
from evenstep.samplers.slicing import Slicing
from evenstep.sources.contents import contents_of
from evenstep.sources.kinds import checked, length_of
from evenstep.sources.parts import tokens_per_record
from evenstep.training.pipeline import build_pipeline

_FORMAT = 1


class Steps:
    """Iterates once over a whole run, and gives this rank's share of each step's batch.

    Before each batch it keys the global generators on the batch's position, so that dropout
    repeats after a resume. It takes the rank from `torch.distributed`, if that is initialized.

    Args:
        dataset: Any map-style or iterable dataset.
        batch_size: Records in one step, over all ranks.
        length: The run's length, such as "3epochs", "500batches" or "50_000records".
        seed: Decides the order of records and every random draw.
        records_per_epoch: None is the dataset's length.
        last_batch: What happens where an epoch does not end on a batch.
        sampler: One of `evenstep.samplers`, or a torch Sampler. None shuffles each pass.
        augment: None leaves the items as they are.
        collate: Makes a batch from a list of items. None is torch's `default_collate`.
        loader: One of `evenstep.loaders`, not yet called.
        workers: Worker processes or threads for each rank. None goes by the cores.
        device: Where the batches are delivered.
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
        sampler: Sampler | Iterable[Any] | None = None,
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
        self.plan: Plan = schedule.resolve(batch_size, None, tokens_per_record(dataset))
        self.step = 0  # the latest step: the number of batches handed out

        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        augment, device = augment or Augment(), torch.device(device)
        if getattr(sampler, "num_replicas", 1) > 1:
            raise UserError("Steps gives each rank its share itself. Leave DistributedSampler out.")
        options = {"workers": workers}
        if "local_ranks" in inspect.signature(loader).parameters:
            options["local_ranks"] = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))

        def make_sampler() -> Any:
            if sampler is None:
                return Shuffle(length_of(dataset) or 1, seed)
            if hasattr(sampler, "records_at"):
                return sampler
            return copy.deepcopy(sampler, {id(dataset): dataset})  # it is replayed from its start

        with preserved_generators():  # the user may have seeded them for the model
            self._pipeline = build_pipeline(
                Feed(dataset, seed, augment, collate, device=device, largest_batch=batch_size),
                self.plan,
                make_sampler,
                lambda feed: with_defaults(loader(feed, **options), Loader, "loader"),
                Slicing(ranks),
                rank,
            )
        self._stream, self._loader = self._pipeline.stream, self._pipeline.loader
        if any([] in self._stream.slicing.sizes(size) for size in self.plan.ruler.batch_sizes):
            raise UserError(
                f"a batch of {self.plan.ruler.batch_sizes[-1]} leaves one of {ranks} ranks with "
                'nothing.\nRaise batch_size, or use last_batch="carry".'
            )
        self._identity = self._pipeline.fingerprint | {"seed": seed, **asdict(self.plan.ruler)}
        self._identity |= contents_of(dataset)
        self._events: dict[str, Event] = {}
        self._own_records = 0

    def __len__(self) -> int:
        return self.plan.total_steps

    def __iter__(self) -> Iterator[Any]:
        if self.step >= len(self):
            warnings.warn(
                f"All {len(self):,} steps are done, so this loop gets no batch. One loop over "
                "Steps is the whole run: set its length, and drop any loop over epochs.",
                stacklevel=2,
            )
        feed = self._pipeline.feed
        with closing(self._loader):
            for micro_batch, batch in self._loader.batches(self._stream.micro_batches(self.step)):
                self.step, self._own_records = self.step + 1, len(micro_batch.positions)
                seed_globals(feed.seed, "forward", micro_batch.positions.start, feed.device)
                yield batch

    @property
    def epoch(self) -> float | None:
        """Fractional, after the latest step."""
        return self.plan.ruler.epoch_after(self.step)

    @property
    def loss_scale(self) -> float:
        """Times a rank's mean loss, it makes DDP's gradient exact where the shares are uneven."""
        all_records = len(self.plan.ruler.positions(self.step))
        return self._own_records * self._stream.slicing.world_size / all_records

    def every(self, duration: str) -> bool:
        """Whether the latest step reached a multiple of the duration, or the run's end."""
        if duration not in self._events:
            every = parse_duration("every", duration)
            self._events[duration] = make_event(every, self.plan.ruler, self.plan.total_steps)
        return self._events[duration].fires_at(self.step)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank, and good for any number of them."""
        return {
            "format": _FORMAT,
            "step": self.step,
            "stream": self._identity,
            "bookmark": self._loader.bookmark,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the loop. It refuses the state of another seed, dataset, sampler or batch size."""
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
