"""What the loop itself costs, in real runs with their logging."""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measuring import Result, compare, pace, trained
from torch import nn
from torch.nn.functional import cross_entropy

from evenstep.config.compose import compose
from evenstep.config.request import read_request
from evenstep.distributed.ranks import Joining, Ranks, join, torchrun_store
from evenstep.runs.attempt import run_attempt
from evenstep.tracking.losses import LossFile
from evenstep.tracking.metrics_file import read_rows
from evenstep.training.loss_meter import LossMeter

from evenstep_lab.datasets import fashion_sample
from evenstep_lab.models import SmallCNN
from evenstep_lab.simclr import SimCLR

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


def loss_record(rounds: int) -> Result:
    """What `losses.bin` adds, which is too little to show as a difference of two whole steps."""

    def recording() -> float:
        with tempfile.TemporaryDirectory() as folder:
            file = LossFile(Path(folder, "losses.bin"), ["train/loss"], 0, resumed=False)
            meter, loss = LossMeter(Ranks(), "the loss", False), torch.tensor(1.0)
            start = time.perf_counter()
            for step in range(1, _STEPS + 1):
                meter.add(step, loss, _BATCH, [])
                if step % 20 == 0:
                    meter.read_back()
                    file.append([meter.take_history()])
            return 1e6 * (time.perf_counter() - start) / _STEPS

    timed = {
        "reading back and writing its loss": recording,
        "bare loop": lambda: 1e6 * _by_hand(one_layer_model(), [_READY] * _STEPS),
    }
    return compare("A step of a one-layer model (microseconds)", timed, "bare loop", rounds)


class EachAlone(SimCLR):
    """Plain accumulation: the same loss, within each micro-batch."""

    mixes_records = True

    def loss(self, model: nn.Module, batch: Any) -> Any:
        return self.batch_loss(model, self.encode(model, batch))


def batch_loss(rounds: int) -> Result:
    own = ["experiment=simclr", *_quiet(24), "micro_batch_size=16", "schedule.log_every=4batches"]
    own += ["schedule.validate_first=false"]
    timed = {
        "batch_loss": lambda: 1e3 * 128 / pace(trained(*own)),
        "plain": lambda: 1e3 * 128 / pace(trained(*own, "task._target_=stepping.EachAlone")),
    }
    return compare("A step of SimCLR in 8 micro-batches (milliseconds)", timed, "plain", rounds)


def two_ranks(rounds: int, what: str = "ddp") -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, __file__, what, str(2 * rounds)], check=True)


def exact(rounds: int) -> None:
    two_ranks(rounds, "exact")


def _trained_on(ranks: Ranks, *overrides: str) -> float:
    with tempfile.TemporaryDirectory() as run, redirect_stdout(None):
        run_attempt(compose(read_request([*overrides, f"hydra.run.dir={run}"]))[0], ranks, print)
        return pace(read_rows(Path(run, "metrics.jsonl"))) if ranks.is_rank_zero else 1


def _exact_on_each_rank(ranks: Ranks, rounds: int) -> None:
    sizes = {"small_cnn": (60, 48), "resnet18": (6, 32)}
    for model, (steps, batch_size) in sizes.items():
        fixed = [*_quiet(steps), f"model={model}", f"batch_size={batch_size}"]
        fixed += [f"micro_batch_size={batch_size // 4}", f"schedule.log_every={steps // 6}batches"]
        timed = {
            "exact=true": partial(_trained_on, ranks, *fixed, "exact=true"),
            "without": partial(_trained_on, ranks, *fixed),
        }
        compare(
            f"{model} on 2 ranks, in 4 micro-batches (images a second)", timed, "without", rounds
        )


def _ddp_on_each_rank(ranks: Ranks, rounds: int) -> None:
    steps, data = 100, torch.utils.data.DataLoader(fashion_sample("train"), 24, shuffle=True)
    ready = [((images - 0.286) / 0.353, labels) for images, labels in data][:steps]
    timed = {
        "evenstep, loading too": partial(_trained_on, ranks, *_quiet(steps)),
        "with BatchNorm on each rank": partial(
            _trained_on, ranks, *_quiet(steps), "micro_batch_size=24"
        ),
        "by hand": lambda: (
            48 / _by_hand(nn.parallel.DistributedDataParallel(SmallCNN(10, 1)), ready)
        ),
    }
    compare("The small CNN on 2 ranks (images a second)", timed, "by hand", rounds)


if __name__ == "__main__":
    joined = join(Joining(), torchrun_store())
    measure = {"ddp": _ddp_on_each_rank, "exact": _exact_on_each_rank}[sys.argv[1]]
    with nullcontext() if joined.is_rank_zero else redirect_stdout(None):
        measure(joined, int(sys.argv[2]))
    torch.distributed.destroy_process_group()
