"""`evenstep find-lr`: trains while the rate rises, until the loss blows up. It saves nothing."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evenstep.config.experiment import build_experiment, build_trainer
from evenstep.config.factory import Factory
from evenstep.errors import UserError
from evenstep.training.loss_meter import Diverged

_NEIGHBOURS = 4  # steps on each side that a loss is smoothed with
_LEAST_STEPS = 10


@dataclass(frozen=True)
class RangeTest:
    name: str  # of the loss
    rates: np.ndarray
    losses: np.ndarray
    has_blown_up: bool

    @property
    def smoothed(self) -> np.ndarray:
        """Over both neighbours, so that the lowest point is not shifted to a higher rate."""
        window = np.ones(2 * _NEIGHBOURS + 1)
        counts = np.convolve(np.ones(len(self.losses)), window, "same")
        return np.convolve(self.losses, window, "same") / counts

    @property
    def lowest_at(self) -> float:
        return float(self.rates[self.smoothed.argmin()])

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate with the lowest loss. None if the loss hardly fell."""
        noise = np.median(np.abs(np.diff(self.losses)))
        has_fallen = self.smoothed[:_LEAST_STEPS].mean() - self.smoothed.min() > noise
        return float(f"{self.lowest_at / 10:.2g}") if has_fallen else None

    def text(self) -> str:
        end = "blew up after" if self.has_blown_up else "had not blown up by"
        lines = [f"{self.name} {end} a rate of {self.rates[-1]:.2g}, at step {len(self.rates)}."]
        if self.suggestion is None:
            lines.append("It hardly fell. Try more --steps, a lower --low or a higher --high.")
        else:
            lines.append(
                f"It fell from {self.smoothed[0]:.4g} to {self.smoothed.min():.4g}, at a rate of "
                f"{self.lowest_at:.2g}. Try a tenth of that: optimizer.lr={self.suggestion:g}"
            )
            lines.append("The best peak rate often lies between the two, so sweep over that range.")
        return "\n".join(lines)

    def plot(self) -> dict[str, Any]:
        def points(losses: np.ndarray) -> list[dict[str, float]]:
            pairs = zip(self.rates.tolist(), losses.tolist(), strict=True)
            return [{"x": rate, "y": loss} for rate, loss in pairs]

        title = "The loss against the rate" + ". Dashed: the suggestion" * bool(self.suggestion)
        lines = [
            {"label": f"mean of {2 * _NEIGHBOURS + 1} steps", "points": points(self.smoothed)},
            {"label": "each step", "points": points(self.losses)},
        ]
        return {
            "title": title,
            "x": "optimizer.lr",
            "y": self.name,
            "lines": lines,
            "mark": self.suggestion,
        }


def run_range_test(factory: Factory, low: float, high: float) -> RangeTest:
    """Over the plan's steps. With phases, it follows the first one's loss."""
    experiment, peak = build_experiment(factory), factory.settings.optimizer["lr"]
    if not peak > 0:
        raise UserError(
            f"optimizer.lr={peak}, but the other rates are relative to it. Set it above 0."
        )
    rates = np.geomspace(low, high, experiment.plan.total_steps)
    trainer = build_trainer(replace(experiment, lr_curve=lambda step: rates[step - 1] / peak))
    steps: list[int] = []
    losses: list[float] = []
    has_blown_up = False
    with closing(trainer.batches):
        trainer.start()
        trainer.batches.start(0)
        for step in experiment.plan.steps():
            trainer.before_step(step)
            trainer.update(trainer.batches.of_step(step, next_log=0))
            trainer.after_step(step)
            try:
                trainer.phases[0].losses.read_back()
            except Diverged:
                has_blown_up = True
                break
            for _, loss in trainer.phases[0].losses.take_history():
                has_blown_up = _blows_up(loss, losses)
                if not has_blown_up:
                    steps.append(step)
                    losses.append(loss)
            if has_blown_up:
                break
    if len(losses) < _LEAST_STEPS:
        raise UserError(
            f"only {len(losses)} step(s) had a sound loss. Try a lower --low, or more --steps."
        )
    return RangeTest(
        trainer.loss_names[0], rates[np.array(steps) - 1], np.array(losses), has_blown_up
    )


def _blows_up(loss: float, before: list[float]) -> bool:
    """If it is as far above the highest of the first losses as that is above 0, or the lowest."""
    if len(before) < _LEAST_STEPS:
        return not math.isfinite(loss)
    first = max(before[:_LEAST_STEPS])
    return not loss <= first + max(abs(first), first - min(before))
