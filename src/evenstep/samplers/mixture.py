"""`sampler=mixture`: several datasets, interleaved in fixed proportions."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from evenstep.errors import UserError, nearest
from evenstep.rng import Ints, derive, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.coverage import never_reached, repeated
from evenstep.samplers.permutation import permute

# The parts alternate in a repeating pattern. Shares are rounded to keep it about this short.
_LONGEST_PATTERN = 100_000


class Mixture(Sampler):
    """Interleaves a dataset's parts evenly. Each part is read in its own shuffled passes.

    Args:
        parts: The name and size of each part, in record order.
        seed: The run's seed.
        shares: The relative share of each part, as a list or by name. None means equal shares.
    """

    def __init__(
        self,
        parts: Mapping[str, int],
        seed: int,
        shares: list[float] | dict[str, float] | None = None,
    ) -> None:
        self.names, self.sizes = list(parts), np.array(list(parts.values()))
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.counts = _counts(self._in_order(shares))
        if len(empty := np.flatnonzero((self.sizes == 0) & (self.counts > 0))):
            raise UserError(
                f"dataset.train's part {self.names[empty[0]]} is empty, but has a share."
            )
        owners = np.repeat(np.arange(len(parts)), self.counts)
        turns = np.concatenate([np.arange(count) for count in self.counts])
        order = np.argsort((turns + 0.5) / self.counts[owners], kind="stable")
        self.owners, self.turns = owners[order], turns[order]
        self.key = root_key(seed, "mixture")

    def records_at(self, positions: Ints) -> Ints:
        patterns, slots = np.divmod(positions, len(self.owners))
        parts = self.owners[slots]
        sizes = self.sizes[parts]
        passes, offsets = np.divmod(patterns * self.counts[parts] + self.turns[slots], sizes)
        return self.starts[parts] + permute(offsets, sizes, derive(derive(self.key, parts), passes))

    def passes(self, positions: int) -> dict[str, float]:
        patterns, rest = divmod(positions, len(self.owners))
        drawn = patterns * self.counts + np.bincount(self.owners[:rest], minlength=len(self.names))
        return dict(zip(self.names, (drawn / np.maximum(self.sizes, 1)).tolist(), strict=True))

    def warnings(self, positions: int) -> list[str]:
        passes, size = np.array(list(self.passes(positions).values())), int(self.sizes.sum())
        missed = round((self.sizes * np.maximum(1 - passes, 0)).sum())
        most = f"Each record of {self.names[passes.argmax()]}"
        return never_reached(missed, size, exact=True) + repeated(
            most, passes.max(), positions / size
        )

    def _in_order(self, shares: list[float] | dict[str, float] | None) -> list[float]:
        if isinstance(shares, Mapping):
            for name in shares.keys() - self.names:
                raise UserError(f"sampler.shares.{name} is no part. {nearest(name, self.names)}")
            shares = [shares[name] for name in self.names if name in shares]
        shares = [1.0] * len(self.names) if shares is None else shares
        if len(shares) != len(self.names):
            raise UserError(
                f"sampler.shares has {len(shares)} value(s), but dataset.train has "
                f"{len(self.names)} part(s): {', '.join(self.names)}.\nGive one share for each."
            )
        if not (all(0 <= share < math.inf for share in shares) and any(shares)):
            raise UserError(f"sampler.shares={shares}, but they must be 0 or above, and not all 0.")
        return shares


def _counts(shares: list[float]) -> Ints:
    """The smallest integers in the same ratio as the shares, read as exact decimals."""
    exact = [Fraction(str(share)) for share in shares]
    exact = [share / sum(exact) for share in exact]
    length = min(math.lcm(*(share.denominator for share in exact)), _LONGEST_PATTERN)
    return np.array([max(round(share * length), share > 0) for share in exact], dtype=np.int64)
