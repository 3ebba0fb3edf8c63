"""What a hook is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.augment import Augment
from evenstep.clock.durations import parse_duration
from evenstep.clock.plan import Event, make_event
from evenstep.clock.watched import WatchedPlan
from evenstep.distributed.ranks import Ranks
from evenstep.errors import UserError
from evenstep.tracking.tracker import Tracker
from evenstep.training.ema import EMA


@dataclass(frozen=True)
class Data:
    classes: list[str] | None
    augment: Augment
    first_batch: Callable[[], Any]


class Context:
    """The run, as hooks see it. There is one for the whole run, so a task may keep it.

    The engine makes it from the `plan`, the `model`, the `task`, the `optimizers`, any `ema`, the
    trainer's `in_eval_mode`, the `ranks`, the `tracker`, the run's `folder` and its `data`. Logging
    is safe on every rank, and rank 0's values are the ones written.
    """

    step: int  # the one under way, from 1; in `on_start`, the number of steps done
    phase: str | None  # in `before_optimizer_step`, if the task has phases
    plan: WatchedPlan  # the run's `Plan`
    model: nn.Module  # without DDP's or `compile`'s wrapper
    task: Any  # as the config built it
    optimizers: dict[str, torch.optim.Optimizer]  # by name; the main one is `optimizer`
    classes: list[str] | None  # their names
    device: torch.device  # of this rank
    rank: int  # from 0
    world_size: int  # the number of ranks

    def __init__(
        self,
        *,
        plan: WatchedPlan,
        model: nn.Module,
        task: Any,
        optimizers: dict[str, torch.optim.Optimizer],
        ema: EMA | None,
        in_eval_mode: Callable[[], AbstractContextManager[None]],
        ranks: Ranks,
        tracker: Tracker,
        folder: Path,
        data: Data,
    ) -> None:
        self.plan, self._folder, self.classes = plan, folder, data.classes
        self.model, self.task, self.optimizers = model, task, optimizers
        self.device, self.rank, self.world_size = ranks.device, ranks.rank, ranks.world_size
        self.step, self.phase = 0, None
        self.wants_to_stop = False
        self._ema, self._in_eval_mode = ema, in_eval_mode
        self._tracker, self._data = tracker, data
        self._events: dict[str, Event] = {}

    @property
    def epoch(self) -> float | None:
        """Fractional, at the end of this step. None under `schedule=by_batches`."""
        return self.plan.ruler.epoch_after(self.step)

    @property
    def progress(self) -> float:
        """From 0 before the first step to 1 at the last."""
        return self.step / self.plan.total_steps

    @property
    def validates(self) -> bool:
        """Whether the schedule validates after this step."""
        return self.plan.unwatched.validation.fires_at(self.step)

    @property
    def folder(self) -> Path:
        """The run's folder."""
        self.plan.reads.add("the run's folder")  # what a hook writes there, no other job gets
        return self._folder

    @property
    def ema(self) -> nn.Module | None:
        """The model with its averaged weights, in eval mode. None without `ema_decay`."""
        return None if self._ema is None else self._ema.shared_module()

    @cached_property
    def sample_batch(self) -> Any:
        """The first 16 validation records, or else training records, as validation gets them."""
        return self._data.first_batch()

    def denormalize(self, images: torch.Tensor) -> torch.Tensor:
        """Turns the model's NCHW inputs back into images from 0 to 1."""
        return self._data.augment.denormalize(images)

    def every(self, duration: str) -> bool:
        """Whether this step reaches a multiple of the duration, or is the run's last."""
        if duration not in self._events:
            parsed = parse_duration("context.every", duration)
            plan = self.plan if parsed.unit == "%" else self.plan.unwatched
            self._events[duration] = make_event(parsed, plan.ruler, plan.total_steps)
        return self.step > 0 and self._events[duration].fires_at(self.step)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode and no gradients, so that a forward pass leaves the training as it was."""
        with self._in_eval_mode(), torch.no_grad():
            yield

    def log(self, values: Mapping[str, Any]) -> None:
        """Puts numbers into this step's row, under these names, even if no log is due."""
        for name, value in values.items():
            if name in ("step", "records", "epoch"):
                raise UserError(f"context.log got {name}, which every row has. Rename it.")
            try:
                number = float(value.detach() if torch.is_tensor(value) else value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise UserError(
                    f"context.log got a {type(value).__name__} for {name}, and takes one number.\n"
                    "For anything else use log_image, log_text or log_table."
                ) from error
            self._tracker.pending[str(name)] = number

    def log_image(self, name: str, image: Any) -> None:
        """A PIL image, a matplotlib figure, or a tensor or array of one image or of several."""
        self._tracker.log_media(self.step, "image", name, image)

    def log_text(self, name: str, text: str) -> None:
        """Like images and tables, it goes to `media/NAME/`, the report and the loggers."""
        self._tracker.log_media(self.step, "text", name, text)

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """A dict for each row, by column."""
        self._tracker.log_media(self.step, "table", name, rows)

    def stop(self) -> None:
        """Finishes the run after this step, as early stopping does. One rank's call is enough."""
        self.wants_to_stop = True
