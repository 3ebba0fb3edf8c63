"""A finished or stopped run's weights, back in its model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.errors import UserError
from evenstep.experiment.factory import Factory
from evenstep.sources.kinds import length_of
from evenstep.training.checkpoints import WEIGHTS, Checkpoints, read_checkpoint
from evenstep.training.learner import Learner
from evenstep.training.modules import deep_copy, load_module_state
from evenstep.training.only_trained import LEFT_OUT, completed
from evenstep.training.restoring import for_this_rank
from evenstep.training.run import Run
from evenstep.training.shard_files import in_memory
from evenstep.training.task import Task, module_of
from evenstep.training.validation import Scores

_KEPT = (*WEIGHTS, "step", "buffers", "best", *LEFT_OUT.values(), "data", "stream", "weights_hash")


@dataclass(frozen=True)
class Trained:
    path: Path
    state: dict[str, Any]

    @classmethod
    def read(cls, run: Path, checkpoint: str | None) -> "Trained":
        """With no checkpoint named, `best.pt` if there is one, and else `last.pt`."""
        path = Checkpoints(run).named_or_best(checkpoint)
        return cls(path, in_memory(_weights_in(path)))

    def load(
        self, model: nn.Module, task: Task | None, device: torch.device
    ) -> dict[str, nn.Module]:
        """The model and any EMA of it, by their metrics' prefix. All end in eval mode."""
        # The average first, from a copy of the model as it was built.
        average = (
            {"ema/": self._filled(model, "ema", device, copy=True)} if self.state["ema"] else {}
        )
        models = {"": self._filled(model, "model", device, copy=False), **average}
        if task is not None and (module := module_of(task)) is not None:
            self._filled(module, "task", device, copy=False)
        return models

    def load_one(self, model: nn.Module, weights: str, device: torch.device) -> nn.Module:
        return self._filled(model, weights, device, copy=False)

    def choose_weights(self, asked: str | None, summary: dict[str, Any]) -> str:
        """`model` or `ema`. By default, those that `best.metric` is of."""
        if asked not in (None, "model", "ema"):
            raise UserError(f"weights={asked}, but it must be model or ema.")
        if asked == "ema" and not self.state["ema"]:
            raise UserError(f"{self.path} has no EMA, since the run set no ema_decay.")
        return asked or (
            "ema" if "/ema/" in (summary.get("best") or {}).get("metric", "") else "model"
        )

    def describe(self, weights: str) -> str:
        average = "the EMA of " if weights == "ema" else ""
        return f"{average}{self.path.name}, of step {self.state['step']}"

    def _filled(self, module: nn.Module, key: str, device: torch.device, copy: bool) -> nn.Module:
        module = deep_copy(module, "ema_decay") if copy else module
        owner = "task" if key == "task" else "model"
        buffers, state = (
            self.state["buffers"].get(owner, ()),
            completed(self.state, {owner: module}),
        )
        try:
            module.train()  # as it was saved, which matters to layers that merge weights in eval()
            load_module_state(module.to(device), state[key], buffers)
        except RuntimeError as error:
            raise UserError(f"{self.path} does not fit the model: {error}") from error
        module.eval()
        return module


def score_test_split(factory: Factory, another_learner: Callable[[], Learner], run: Run) -> Scores:
    """`test_at_end`: what `evenstep eval --split test` gives, on all ranks."""
    ranks, path, state = run.ranks, Path(), None
    with ranks.share_errors():
        dataset = factory.test_set()
        if ranks.is_rank_zero:
            path = Checkpoints(Path(factory.job.folder)).named_or_best(None)
            state = _weights_in(path)
            described = Trained(path, state).describe("model")
            run.tracker.console.info(f"Scoring {described}, on the test split.")
    augment = factory.augment(factory.plan(length_of(factory.splits.train)))
    if run.learner.sharding is None:
        # Rank 0 sends it, since the other nodes may not see the folder.
        trained, task = Trained(path, ranks.broadcast(in_memory(state))), factory.task()
        models = trained.load(factory.model(), task, ranks.device)
        return factory.validation(dataset, "test", augment, task).score(models, run.watchdog.beat)
    learner = another_learner()  # whose shards take the room that the gradients had
    learner.load_weights(completed(for_this_rank(state, None, learner), learner.modules))
    validation = factory.validation(dataset, "test", augment, learner.task)
    with learner.evaluating() as models:
        return replace(validation, around=learner.independently).score(models, run.watchdog.beat)


def _weights_in(path: Path) -> dict[str, Any]:
    state = read_checkpoint(path, only_weights=True)
    return {key: state[key] for key in _KEPT}
