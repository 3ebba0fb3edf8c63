"""`evenstep average`: the mean of checkpoints' weights, with BatchNorm's statistics taken anew."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evenstep.checkpoints.files import Checkpoints, read_checkpoint
from evenstep.checkpoints.only_trained import completed
from evenstep.checkpoints.shard_files import in_memory
from evenstep.checkpoints.weight_files import read_weights
from evenstep.config.experiment import Experiment
from evenstep.config.instantiate import config_errors
from evenstep.config.saved import SavedRun
from evenstep.config.trial import Trial
from evenstep.errors import UserError
from evenstep.modules.roots import by_checkpoint_key, load_module_state
from evenstep.refusals import refuse
from evenstep.sources.contents import changes
from evenstep.sources.holdout import HOLDOUT_KEYS
from evenstep.sources.kinds import is_iterable

Weights = dict[str, Any]  # a state dict for `model`, and for `task` one or None
_STEPS_OF_AN_ITERABLE = 200


@dataclass(frozen=True)
class Source:
    path: Path
    run: SavedRun | None


def find_sources(names: list[str], last: int) -> list[Source]:
    sources = []
    for name in names:
        path = Path(name).expanduser().absolute()
        if path.is_file():
            is_in_run = (path.parent.parent / "run.json").exists()
            sources.append(Source(path, SavedRun.open(path.parents[1]) if is_in_run else None))
        else:
            run = SavedRun.open(name)
            sources += [Source(path, run) for path in _latest(run, last)]
    if len({source.path.resolve() for source in sources}) < max(len(sources), 2):
        raise UserError(
            "an average needs two checkpoints or more, each named once.\nName several runs or "
            "files, or add --last 2."
        )
    return sources


def _latest(run: SavedRun, count: int) -> list[Path]:
    """Not `best.pt`, which validation has chosen."""
    checkpoints = Checkpoints(run.folder.path)
    states = checkpoints.readable().items()
    paths = list({state["step"]: p for p, state in states if p != checkpoints.best}.values())
    if len(paths) < count:
        raise UserError(
            f"--last {count}, but {run.folder} has {len(paths)} checkpoint(s) beside best.pt.\n"
            f"Lower it, or train with checkpoint.keep={count} or checkpoint.keep_every."
        )
    return paths[-count:]


def check_same_holdout(runs: list[SavedRun]) -> None:
    def held_out(run: SavedRun) -> list[Any]:
        return [run.config["dataset"].get(key) for key in HOLDOUT_KEYS]

    data = [Checkpoints(run.folder.path).fingerprints() for run in runs]
    data = [
        {k: v for k, v in own.items() if k.startswith(("training", "validation"))} for own in data
    ]
    for run, own in zip(runs, data, strict=True):
        if held_out(run) != held_out(runs[0]) or changes(data[0], own):
            refuse(
                "trained_on",
                f"{run.folder} and {runs[0].folder} differ in their data or holdout, so one may "
                "have trained on what the other validates on.\nAverage runs of one split.",
            )


def mean_weights(sources: list[Source], modules: Mapping[str, nn.Module]) -> Weights:
    """What is not a float, such as a count, is the last source's. One file is read at a time."""
    sums: Weights = {}
    for source in sources:
        weights = _weights_of(source.path, modules)
        for owner, state in weights.items():
            total = sums.setdefault(owner, {})
            shapes = [{k: getattr(v, "shape", None) for k, v in s.items()} for s in (total, state)]
            if source is not sources[0] and shapes[0] != shapes[1]:
                name = next(
                    k for k in shapes[0] | shapes[1] if shapes[0].get(k, 0) != shapes[1].get(k, 0)
                )
                raise UserError(
                    f"{source.path} and {sources[0].path} differ in the {owner}'s {name}.\n"
                    "Only checkpoints of one model can be averaged."
                )
            for name, value in state.items():
                total[name] = total.get(name, 0) + value.double() if _is_float(value) else value
    for owner, state in weights.items():
        for name in filter(lambda name: _is_float(state[name]), list(state)):
            state[name] = (sums[owner].pop(name) / len(sources)).to(state[name].dtype)
    return {"model": weights["model"], "task": weights["task"] or None}


def _weights_of(path: Path, modules: Mapping[str, nn.Module]) -> Weights:
    if (state := read_weights(path)) is None:
        saved = read_checkpoint(path, only_weights=True)
        state = completed({**saved, "ema": None}, modules)
    return {owner: in_memory(state.get(owner) or {}) for owner in ("model", "task")}


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def has_statistics(weights: Weights) -> bool:
    return any(name.endswith("running_mean") for state in weights.values() for name in state or ())


def renew_statistics(
    experiment: Experiment, weights: Weights, saved: Mapping[str, Any], steps: int | None
) -> int:
    """As torch's `update_bn`, on the run's last batches. Returns how many records it read.

    `saved` is a checkpoint of the run. A layer that it holds in eval mode keeps the mean.
    """
    modules = by_checkpoint_key(experiment.modes.roots)
    experiment.modes.train()
    if saved["in_eval"] is not None:
        experiment.modes.restore(saved["in_eval"])
    for owner, module in modules.items():
        try:
            if weights[owner] is not None:
                load_module_state(module, weights[owner], saved["buffers"].get(owner, ()))
        except RuntimeError as error:
            raise UserError(f"the weights do not fit the run's {owner}: {error}") from error
    trial = Trial(experiment.factory, experiment.model, experiment.task)
    trial.forward.to(experiment.factory.ranks.device)
    norms: list[Any] = [
        m for m in trial.forward.modules() if m.training and hasattr(m, "reset_running_stats")
    ]
    before = [{k: v.clone() for k, v in norm.named_buffers()} for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # a plain mean over the batches

    first, last = _steps_to_read(experiment, saved["step"], steps)
    pipeline, stop, records = experiment.pipeline, experiment.plan.ruler.positions(last).stop, 0
    wanted = takewhile(lambda m: m.positions.start < stop, pipeline.stream.micro_batches(first - 1))
    with (
        closing(pipeline.loader),
        config_errors("the pass for BatchNorm, which --steps 0 leaves out,"),
    ):
        for micro_batch, batch in pipeline.loader.batches(wanted):
            trial.losses(batch, micro_batch.positions.start, sets_modes=False)
            records += len(micro_batch.positions)
    for norm, buffers in zip(norms, before, strict=True):
        if not norm.num_batches_tracked:  # the task never calls it
            norm.load_state_dict(buffers, strict=False)
    for owner, module in modules.items():
        if weights[owner] is not None:
            weights[owner] = module.cpu().state_dict()
    return records


def _steps_to_read(experiment: Experiment, last: int, steps: int | None) -> tuple[int, int]:
    """One pass by default. The latest steps, since an augmentation may change during the run."""
    train, plan = experiment.splits.train, experiment.plan
    if is_iterable(train):  # which is read from its start
        return 1, min(steps or _STEPS_OF_AN_ITERABLE, plan.total_steps)
    steps = steps or -(-len(train) // plan.ruler.batch_size)
    return max(last - steps, 0) + 1, last
