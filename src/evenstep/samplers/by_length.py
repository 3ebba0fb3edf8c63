"""`sampler=by_length`: batches of records of about one length, which need little padding."""

from functools import lru_cache

import numpy as np

from evenstep.clock.plan import Plan
from evenstep.errors import UserError, require_at_least
from evenstep.rng import Ints, derive, derive_one, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.coverage import never_reached
from evenstep.samplers.permutation import permute


class ByLength(Sampler):
    """Shuffles each pass, sorts stretches of it by length, and shuffles their batches.

    Every record still comes once a pass. A batch that spans two passes is not sorted.

    Args:
        lengths: Each record's length: by default the dataset's `lengths`.
        seed: The run's seed.
        plan: The run's plan, for where its batches start.
        window: How many batches are sorted together. More gives less padding, and less randomness.
    """

    def __init__(self, lengths: np.ndarray | None, seed: int, plan: Plan, window: int = 50) -> None:
        require_at_least("sampler.window", window, 1)
        if lengths is None:
            raise UserError(
                "sampler=by_length needs a dataset with `lengths`, one for each record."
            )
        if len(plan.ruler.full_sizes) > 1:
            raise UserError(
                "sampler=by_length sorts whole batches, so it cannot go with batch_ramp."
            )
        self.lengths, self.batch_size = np.asarray(lengths), plan.ruler.batch_size
        self.span, self.carries = window * self.batch_size, plan.ruler.last_batch == "carry"
        self.key, self.batch_key = root_key(seed, "by_length"), root_key(seed, "by_length batches")
        self._window = lru_cache(maxsize=4)(self._sorted_window)

    def records_at(self, positions: Ints) -> Ints:
        passes, offsets = np.divmod(positions, len(self.lengths))
        # The head of a pass, which fills up the batch that the pass before began, is window -1.
        heads = -passes * len(self.lengths) % self.batch_size * self.carries
        windows = (offsets - heads) // self.span
        firsts = np.maximum(heads + windows * self.span, 0)
        stops = np.minimum(heads + (windows + 1) * self.span, len(self.lengths))
        records = np.empty_like(positions)
        for number, first, stop in np.unique(np.stack([passes, firsts, stops], 1), axis=0).tolist():
            own = (passes == number) & (firsts == first)
            records[own] = self._window(number, first, stop)[offsets[own] - first]
        return records

    def warnings(self, positions: int) -> list[str]:
        return never_reached(len(self.lengths) - positions, len(self.lengths), exact=True)

    def _sorted_window(self, number: int, first: int, stop: int) -> Ints:
        offsets = np.arange(first, stop)
        records = permute(
            offsets, len(self.lengths), derive(self.key, np.full(len(offsets), number))
        )
        if count := len(records) // self.batch_size:
            whole = records[: count * self.batch_size]
            batches = whole[np.argsort(self.lengths[whole], kind="stable")].reshape(count, -1)
            keys = derive(derive_one(self.batch_key, number), np.full(count, first))
            whole[:] = batches[permute(np.arange(count), count, keys)].flatten()
        return records
