"""`sampler=mixture`: several datasets, interleaved in proportions that may change by stages."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.errors import UserError, nearest
from evenstep.rng import Ints, derive, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.coverage import never_reached, repeated
from evenstep.samplers.permutation import permute

# The parts alternate in a repeating pattern. Shares are rounded to keep it about this short.
_LONGEST_PATTERN = 100_000


@dataclass(frozen=True)
class MixtureStage:
    until: DurationText
    shares: list[float] | dict[str, float]


class _Pattern:
    """One stage: whose turn it is at each position from `start` on, and that part's draw number."""

    def __init__(self, counts: Ints, start: int, drawn_before: Ints) -> None:
        self.counts, self.start, self.drawn_before = counts, start, drawn_before
        owners = np.repeat(np.arange(len(counts)), counts)
        turns = np.concatenate([np.arange(count) for count in counts])
        order = np.argsort((turns + 0.5) / counts[owners], kind="stable")
        self.owners, self.turns = owners[order], turns[order]

    def draws(self, positions: Ints) -> tuple[Ints, Ints]:
        patterns, slots = np.divmod(positions - self.start, len(self.owners))
        parts = self.owners[slots]
        return parts, self.drawn_before[parts] + patterns * self.counts[parts] + self.turns[slots]

    def drawn(self, position: int) -> Ints:
        """How many records each part has given before this position."""
        patterns, rest = divmod(position - self.start, len(self.owners))
        partial = np.bincount(self.owners[:rest], minlength=len(self.counts))
        return self.drawn_before + patterns * self.counts + partial


class Mixture(Sampler):
    """Interleaves a dataset's parts evenly. Each part is read in its own shuffled passes.

    Args:
        parts: The name and size of each part, in record order.
        seed: The run's seed.
        shares: The relative share of each part, as a list or by name. None means equal shares.
        stages: Other shares before those, each with an `until` that counts from the run's start.
            A part goes on where it was in the stage before.
        plan: The run's plan, which converts durations to positions. Only `stages` needs it.
    """

    def __init__(
        self,
        parts: Mapping[str, int],
        seed: int,
        shares: list[float] | dict[str, float] | None = None,
        stages: list[MixtureStage] | None = None,
        plan: Plan | None = None,
    ) -> None:
        self.names, self.sizes = list(parts), np.array(list(parts.values()))
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.key = root_key(seed, "mixture")
        self.patterns: list[_Pattern] = []
        start, drawn = 0, np.zeros(len(parts), np.int64)
        for number, stage in enumerate(stages or ()):
            if plan is None:
                raise UserError("a Mixture with stages needs the run's plan.")
            key = f"sampler.stages.{number}"
            self.patterns.append(
                _Pattern(self._counts(stage.shares, f"{key}.shares"), start, drawn)
            )
            end = plan.to_position(until := parse_duration(f"{key}.until", stage.until))
            if end <= start:
                raise UserError(
                    f"{until} leaves that stage empty. Each until counts from the start."
                )
            start, drawn = end, self.patterns[-1].drawn(end)
        self.patterns.append(_Pattern(self._counts(shares, "sampler.shares"), start, drawn))
        self.stage_starts = [pattern.start for pattern in self.patterns[1:]]

    def records_at(self, positions: Ints) -> Ints:
        stages = np.searchsorted(self.stage_starts, positions, side="right")
        parts, draws = np.empty_like(positions), np.empty_like(positions)
        for stage in np.unique(stages):
            own = stages == stage
            parts[own], draws[own] = self.patterns[stage].draws(positions[own])
        sizes = self.sizes[parts]
        passes, offsets = np.divmod(draws, sizes)
        return self.starts[parts] + permute(offsets, sizes, derive(derive(self.key, parts), passes))

    def passes(self, positions: int) -> dict[str, float]:
        drawn = self.patterns[bisect.bisect(self.stage_starts, positions)].drawn(positions)
        return dict(zip(self.names, (drawn / np.maximum(self.sizes, 1)).tolist(), strict=True))

    def notes(self) -> list[str]:
        def shares(counts: Ints) -> str:
            pairs = zip(self.names, counts / counts.sum(), strict=True)
            return ", ".join(f"{share:.0%} {name}" for name, share in pairs)

        stages = [f"from record {each.start:,}: {shares(each.counts)}" for each in self.patterns]
        return [f"The mixture is, {'; '.join(stages)}."] if self.stage_starts else []

    def warnings(self, positions: int) -> list[str]:
        passes, size = np.array(list(self.passes(positions).values())), int(self.sizes.sum())
        missed = round((self.sizes * np.maximum(1 - passes, 0)).sum())
        most = f"Each record of {self.names[passes.argmax()]}"
        return never_reached(missed, size, exact=True) + repeated(
            most, passes.max(), positions / size
        )

    def _counts(self, shares: list[float] | dict[str, float] | None, key: str) -> Ints:
        if isinstance(shares, Mapping):
            for name in shares.keys() - self.names:
                raise UserError(f"{key}.{name} is no part. {nearest(name, self.names)}")
            shares = [shares[name] for name in self.names if name in shares]
        shares = [1.0] * len(self.names) if shares is None else shares
        if len(shares) != len(self.names):
            raise UserError(
                f"{key} has {len(shares)} value(s), but dataset.train has "
                f"{len(self.names)} part(s): {', '.join(self.names)}.\nGive one share for each."
            )
        if not (all(0 <= share < math.inf for share in shares) and any(shares)):
            raise UserError(f"{key}={shares}, but they must be 0 or above, and not all 0.")
        counts = _whole_numbers(shares)
        for empty in np.flatnonzero((self.sizes == 0) & (counts > 0)):
            raise UserError(f"dataset.train's part {self.names[empty]} is empty, but has a share.")
        return counts


def _whole_numbers(shares: list[float]) -> Ints:
    """The smallest integers in the same ratio as the shares, read as exact decimals."""
    exact = [Fraction(str(share)) for share in shares]
    exact = [share / sum(exact) for share in exact]
    length = min(math.lcm(*(share.denominator for share in exact)), _LONGEST_PATTERN)
    return np.array([max(round(share * length), share > 0) for share in exact], dtype=np.int64)
