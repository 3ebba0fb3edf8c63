"""What the loop itself costs, in real runs with their logging."""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from measuring import Result, compare, pace, trained
from torch import nn
from torch.nn.functional import cross_entropy

_STEPS, _BATCH = 4000, 32
_READY = torch.randn(_BATCH, 16), torch.zeros(_BATCH, dtype=torch.int64)


class Ready:
    """A loader whose batch is always there."""

    description = "ready"

    def __init__(self, **_options: Any) -> None:
        pass

    def batches(self, micro_batches: Iterable[Any]) -> Iterator[Any]:
        return ((micro_batch, _READY) for micro_batch in micro_batches)

    def close(self) -> None:
        pass


class Idle:
    """A callback with every hook of a step."""

    def before_step(self, context: Any) -> None:
        pass

    before_optimizer_step = after_step = before_step


def one_layer_model(**_options: Any) -> nn.Module:
    return nn.Linear(16, 4)


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)


def _by_hand(model: nn.Module, batches: list[Any]) -> float:
    """Seconds a step, after the first fifth of them."""
    optimizer, warm = _optimizer(model), len(batches) // 5
    for number, (inputs, labels) in enumerate(batches):
        if number == warm:
            start = time.perf_counter()
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return (time.perf_counter() - start) / (len(batches) - warm)


def _lightning() -> float:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    model, times = one_layer_model(), []

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            times.append(time.perf_counter())
            return cross_entropy(model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _optimizer(model)

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(Module(), (_READY for _ in range(_STEPS // 2)))
    return 1e6 * (times[-1] - times[400]) / len(times[401:])


def _quiet(steps: int) -> list[str]:
    never = [f"schedule.{event}_every=never" for event in ("validate", "checkpoint")]
    return [*never, f"schedule.length={steps}batches", "dataset.test=null", "launch.device=cpu"]


def one_layer(rounds: int) -> Result:
    own = ["model._target_=stepping.one_layer_model", "loader._target_=stepping.Ready"]
    own += [*_quiet(_STEPS), f"batch_size={_BATCH}"]
    idle = [f"+callbacks.{name}._target_=stepping.Idle" for name in "abc"]
    timed = {
        "evenstep": lambda: 1e6 * _BATCH / pace(trained(*own)),
        "with three idle callbacks": lambda: 1e6 * _BATCH / pace(trained(*own, *idle)),
        "bare loop": lambda: 1e6 * _by_hand(one_layer_model(), [_READY] * _STEPS),
        "Lightning, barebones": _lightning,
    }
    return compare("A whole step of a one-layer model (microseconds)", timed, "bare loop", rounds)


def two_ranks(rounds: int) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, __file__, str(2 * rounds)], check=True)


def _on_each_rank(rounds: int) -> None:
    from evenstep.config.compose import compose
    from evenstep.config.request import read_request
    from evenstep.distributed.ranks import join, torchrun_store
    from evenstep.experiment.attempt import run_attempt
    from evenstep.tracking.metrics_file import read_rows

    from evenstep_lab.datasets import fashion_sample
    from evenstep_lab.models import SmallCNN

    ranks, steps = join("cpu", torchrun_store()), 100
    data = torch.utils.data.DataLoader(fashion_sample("train"), 24, shuffle=True)
    ready = [((images - 0.286) / 0.353, labels) for images, labels in data][:steps]

    def ours() -> float:
        with tempfile.TemporaryDirectory() as run, redirect_stdout(None):
            run_attempt(
                compose(read_request([*_quiet(steps), f"hydra.run.dir={run}"]))[0], ranks, print
            )
            return pace(read_rows(Path(run, "metrics.jsonl"))) if ranks.is_rank_zero else 1

    timed = {
        "evenstep, loading too": ours,
        "by hand": lambda: (
            48 / _by_hand(nn.parallel.DistributedDataParallel(SmallCNN(10, 1)), ready)
        ),
    }
    with nullcontext() if ranks.is_rank_zero else redirect_stdout(None):
        compare("The small CNN on 2 ranks (images a second)", timed, "by hand", rounds)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _on_each_rank(int(sys.argv[1]))
