"""Several datasets as one, for `sampler=mixture`."""

import bisect
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from evenstep.errors import UserError
from evenstep.sources.dataset import about
from evenstep.sources.kinds import checked, is_iterable, notes_of, unwrapped
from evenstep.sources.labels import classes_of


class Parts(ConcatDataset[Any]):
    """A ConcatDataset with named parts, for `sampler=mixture`.

    Args:
        **parts: The map-style datasets, by name. Those that list `classes` must list the same.
    """

    def __init__(self, **parts: Any) -> None:
        for name, part in parts.items():
            if is_iterable(checked(f"train.{name}", part)):
                raise UserError(
                    f"the part {name} is an iterable, but a mixture needs random access."
                )
        super().__init__(parts.values())
        self.names = list(parts)
        self.plan_notes = [
            f"{name}: {note}" for name, part in parts.items() for note in notes_of(part)
        ]
        known = {name: found for name, part in parts.items() if (found := classes_of(part))}
        if len({tuple(classes) for classes in known.values()}) > 1:
            raise UserError(
                f"the parts {', '.join(known)} have different classes, so one label would mean "
                "two things.\nGive each part the same list as `classes`."
            )


def parts_of(dataset: Any) -> dict[str, int]:
    """The name and size of each part, in record order. Most datasets are one part."""
    whole, subset = unwrapped(dataset)
    if not isinstance(whole, ConcatDataset) or (subset is not None and any(np.diff(subset) < 0)):
        return {"train": len(dataset)}
    ends = whole.cumulative_sizes if subset is None else subset.searchsorted(whole.cumulative_sizes)
    names = getattr(whole, "names", [f"part{n}" for n in range(len(ends))])
    return dict(zip(names, np.diff(ends, prepend=0).tolist(), strict=True))


def locate(dataset: Any, record: int) -> tuple[Any, int]:
    """The innermost dataset that holds a record, and the record's index in it."""
    dataset, subset = unwrapped(dataset)
    record = record if subset is None else int(subset[record])
    if not isinstance(dataset, ConcatDataset):
        return dataset, record
    part = bisect.bisect_right(dataset.cumulative_sizes, record)
    return locate(dataset.datasets[part], record - ([0, *dataset.cumulative_sizes][part]))


def name_of(dataset: Any, record: int) -> str | None:
    """The file that a record comes from, if its dataset knows."""
    if is_iterable(dataset):
        return None
    dataset, record = locate(dataset, record)
    return dataset.name_of(record) if hasattr(dataset, "name_of") else None


def tokens_per_record(dataset: Any) -> int | None:
    """The dataset's attribute of that name, or its parts' if they agree."""
    dataset = unwrapped(dataset)[0]
    if isinstance(own := about(dataset).tokens_per_record, int | np.integer):
        return int(own) or None
    found = (
        set(map(tokens_per_record, dataset.datasets)) if isinstance(dataset, ConcatDataset) else ()
    )
    return next(iter(found)) if len(found) == 1 else None


def lengths_of(dataset: Any) -> np.ndarray | None:
    """Each record's length, from the dataset's `lengths`."""
    whole, subset = unwrapped(dataset)
    if (lengths := about(whole).lengths) is None and isinstance(whole, ConcatDataset):
        parts = [each for part in whole.datasets if (each := lengths_of(part)) is not None]
        lengths = np.concatenate(parts) if len(parts) == len(whole.datasets) else None
    if lengths is None:
        return None
    return np.asarray(lengths) if subset is None else np.asarray(lengths)[subset]
