"""`sampler=triplet`: triplets for metric learning."""

from collections.abc import Sequence

import numpy as np

from evenstep.errors import UserError
from evenstep.rng import Ints, below, derive, root_key
from evenstep.samplers.base import Sampler
from evenstep.samplers.classes import Classes
from evenstep.samplers.coverage import never_reached
from evenstep.samplers.permutation import permute


class Triplet(Sampler):
    """Yields (anchor, positive, negative) triplets. The anchors come in shuffled passes.

    The positive is another record of the anchor's class, and the negative any record of another
    class. A record that is alone in its class serves only as a negative.

    Args:
        targets: The class label of each record.
        seed: The run's seed.
        classes: The class names, used in warnings.
    """

    group_size = pattern_size = 3

    def __init__(
        self, targets: np.ndarray | None, seed: int, classes: Sequence[str] | None = None
    ) -> None:
        self.classes = Classes("triplet", targets, classes)
        self.anchor_classes = np.flatnonzero(self.classes.sizes > 1)
        if len(self.classes) < 2 or not len(self.anchor_classes):
            raise UserError(
                "sampler=triplet needs two classes, and two records in one of them.\n"
                "Check the dataset's `targets`."
            )
        self.anchor_ends = np.cumsum(self.classes.sizes[self.anchor_classes])
        self.anchor_key, self.partner_key = root_key(seed, "triplet"), root_key(seed, "partner")

    def records_at(self, positions: Ints) -> Ints:
        triplets, roles = np.divmod(positions, 3)
        passes, offsets = np.divmod(triplets, self.anchor_ends[-1])
        picks = permute(offsets, self.anchor_ends[-1], derive(self.anchor_key, passes))
        which = np.searchsorted(self.anchor_ends, picks, "right")
        classes = self.anchor_classes[which]
        starts, sizes = self.classes.starts[classes], self.classes.sizes[classes]
        anchors = picks - (self.anchor_ends[which] - sizes)

        keys = derive(self.partner_key, positions)
        positives = (anchors + 1 + below(keys, sizes - 1)) % sizes
        outsiders = below(keys, len(self.classes.records) - sizes)
        negatives = outsiders + np.where(outsiders >= starts, sizes, 0)
        return self.classes.records[
            np.choose(roles, [starts + anchors, starts + positives, negatives])
        ]

    def warnings(self, positions: int) -> list[str]:
        size, triplets = len(self.classes.records), positions / 3
        found = never_reached(max(size - triplets, 0) * np.exp(-2 * triplets / size), size)
        if alone := len(self.classes) - len(self.anchor_classes):
            found.append(f"{alone} class(es) have one record, which serves only as a negative.")
        return found
