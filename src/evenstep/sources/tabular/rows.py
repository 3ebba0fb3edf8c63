"""A table's rows as a dataset. A run fits the encoding of its inputs after the holdout."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from evenstep.errors import UserError
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.kinds import unwrapped
from evenstep.sources.tabular.cells import Cells
from evenstep.sources.tabular.encoding import Encoding, encode, width

Rows = Sequence[int] | None


class TableRows(ArrayDataset):
    """`fit` makes an encoding from those rows of the training split, or from all."""

    holds_images = False

    def __init__(
        self,
        cells: Cells,
        targets: np.ndarray,
        classes: list[str] | None,
        fit: Callable[[Rows], Encoding],
        asked: dict[str, Any] | None = None,
    ) -> None:
        self.cells, self.targets, self.classes = cells, targets, classes
        self.fit, self.asked = fit, asked
        self.groups, self.plan_notes = None, []
        self.content_keys: np.ndarray | None = None
        self.content_id: str | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def encoding(self) -> Encoding:
        return self.fit(None)

    @cached_property
    def x(self) -> np.ndarray:  # type: ignore[override]
        return encode(self.cells, self.encoding)

    @property
    def num_features(self) -> int:
        return width(self.encoding)

    @property
    def target_scale(self) -> list[float]:
        """The mean and the standard deviation of a number to predict. 0 and 1 for classes."""
        return self.encoding["target_scale"]

    def use(self, encoding: Encoding) -> None:
        """It encodes at once, so that a bad cell is found before training."""
        if vars(self).get("encoding") is not encoding:
            self.encoding, self.x = encoding, encode(self.cells, encoding)


def table_in(dataset: Any) -> TableRows | None:
    whole = unwrapped(dataset)[0]
    if isinstance(whole, ConcatDataset) and any(table_in(part) for part in whole.datasets):
        raise UserError(
            "a table cannot be a part of a mixture, since each part would be scaled in its own "
            "way.\nList the files together, as in 'dataset.splits={train:[a.csv,b.csv]}'."
        )
    return whole if isinstance(whole, TableRows) else None


def encoding_for(train: Any, saved: Encoding | None) -> Encoding | None:
    """Weights keep the encoding that they were trained with, unless the config asks for another."""
    if (table := table_in(train)) is None:
        return None
    if saved is not None and saved["asked"] == table.asked:
        return saved
    subset = unwrapped(train)[1]
    return table.fit(None if subset is None else subset.tolist())
