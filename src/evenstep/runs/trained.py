"""A finished or stopped run's weights, back in its model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.checkpoints.files import WEIGHTS, Checkpoints
from evenstep.checkpoints.only_trained import LEFT_OUT, completed
from evenstep.checkpoints.restoring import for_this_rank
from evenstep.checkpoints.shard_files import in_memory
from evenstep.checkpoints.weight_files import read_for_run
from evenstep.config.experiment import Experiment, blocks_of, build_modules
from evenstep.errors import UserError
from evenstep.modules.roots import by_checkpoint_key, deep_copy, load_module_state, roots_of
from evenstep.tracking.console import Console
from evenstep.training.ema import load_weights, make_ema, models_to_score
from evenstep.training.task import Task, module_of
from evenstep.training.validation import Scores
from evenstep.training.watchdog import Watchdog

_KEPT = (*WEIGHTS, "step", "buffers", "best", *LEFT_OUT.values(), "data", "stream", "weights_hash")


@dataclass(frozen=True)
class Trained:
    path: Path
    state: dict[str, Any]

    @classmethod
    def read(cls, run: Path, checkpoint: str | None) -> "Trained":
        """With no checkpoint named, `best.pt` if there is one, and else `last.pt`."""
        path = Checkpoints(run).named_or_best(checkpoint)
        return cls(path, in_memory(_weights_in(run, path)))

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
        chose_by_ema = "/ema/" in (summary.get("best") or {}).get("metric", "")
        return asked or ("ema" if chose_by_ema and self.state["ema"] else "model")

    def describe(self, weights: str) -> str:
        average = "the EMA of " if weights == "ema" else ""
        step = "" if self.state["step"] is None else f", of step {self.state['step']}"
        return f"{average}{self.path.name}{step}"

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


def score_test_split(experiment: Experiment, console: Console, watchdog: Watchdog) -> Scores:
    """`test_at_end`: what `evenstep eval --split test` gives, on all ranks."""
    factory, path, state = experiment.factory, Path(), None
    ranks = factory.ranks
    with ranks.share_errors():
        dataset = factory.test_set()
        if ranks.is_rank_zero:
            path = Checkpoints(Path(factory.job.folder)).named_or_best(None)
            state = _weights_in(path.parents[1], path)
            console.info(f"Scoring {Trained(path, state).describe('model')}, on the test split.")
    augment = factory.augment(experiment.plan)
    if not factory.is_sharded:
        # Rank 0 sends it, since the other nodes may not see the folder.
        trained, task = Trained(path, ranks.broadcast(in_memory(state))), factory.task()
        models = trained.load(factory.model(), task, ranks.device)
        return factory.validation(dataset, "test", augment, task).score(models, watchdog.beat)

    # A second sharded model, in the room that the gradients had.
    model, task = build_modules(factory, experiment.pipeline, leave_on_meta=True)
    roots, strategy = roots_of(model, module_of(task)), factory.strategy()
    strategy.place(roots, blocks_of(roots, factory.settings))
    modules, ema = by_checkpoint_key(roots), make_ema(model, factory.settings.ema_decay, strategy)
    for module in modules.values():
        module.train()  # as it was saved
    load_weights(completed(for_this_rank(state, None, ranks, roots, []), modules), modules, ema)
    for module in modules.values():
        module.eval()
    validation = factory.validation(dataset, "test", augment, task)
    models = models_to_score(model, ema)
    with strategy.unsharded():
        return replace(validation, around=strategy.independently).score(models, watchdog.beat)


def _weights_in(run: Path, path: Path) -> dict[str, Any]:
    return {k: v for k, v in read_for_run(run, path, only_weights=True).items() if k in _KEPT}
