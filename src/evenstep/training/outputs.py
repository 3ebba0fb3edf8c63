"""What a task's `evaluate` or `predict` returns: kept batch by batch, and joined on rank 0."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from evenstep.containers import map_tensors
from evenstep.errors import UserError
from evenstep.serialization import without_numpy

Packed = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Sum:
    """Marks an output of `evaluate` as an array to add up, and not as a row for each record.

    Args:
        value: This batch's array, such as a confusion matrix. `metrics` gets the total.
    """

    value: torch.Tensor | np.ndarray


class Outputs:
    """One rank's outputs. With `in_order`, even the rounding of a `Sum` ignores the ranks."""

    def __init__(self, in_order: bool = False) -> None:
        self.in_order = in_order
        # By name: each batch's first position, its number of records, and its value.
        self._batches: dict[str, list[tuple[int, int, Any]]] = defaultdict(list)
        self._kinds: dict[str, str] = {}

    def add(self, positions: range, outputs: Mapping[str, Any]) -> None:
        for name, value in outputs.items():
            if _is_sum_and_weight(value) and len(positions) != 2:
                raise UserError(
                    f"the task's output {name} is a pair, as `loss` returns it, and not a row for "
                    f'each record.\nReturn: {{"{name}": the sum, "weight": the weight}}'
                )
            kind, value = _kept(name, value)
            if self._kinds.setdefault(name, kind) != kind:
                raise _mixed(name)
            batches = self._batches[name]
            if kind == "list" and not batches:
                _check_plain(name, value)
            if kind == "sum" and batches and not (self.in_order and value.is_floating_point()):
                _check_shapes(name, [batches[0][2], value])
                batches[0][2].add_(value)
            else:
                batches.append((positions.start, len(positions), value))

    def packed(self) -> Packed:
        """Few tensors, since each costs much to send."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # the copies to the host were not waited for
        packed: Packed = {}
        for name, batches in self._batches.items():
            starts, records, values = zip(*batches, strict=True)
            entry = {"kind": self._kinds[name], "batches": np.array([starts, records])}
            if entry["kind"] == "list":
                packed[name] = entry | {"values": list(values)}
                continue
            runs = [list(run) for _, run in itertools.groupby(values, _layout)]
            packed[name] = entry | {"values": [torch.stack(run).cpu() for run in runs]}
        return packed


def joined(of_ranks: list[Packed]) -> dict[str, Any]:
    """Numbers and arrays summed, and rows in record order."""
    result = {}
    for name in dict.fromkeys(name for each in of_ranks for name in each):
        entries = [each[name] for each in of_ranks if name in each]
        if len(kinds := {each["kind"] for each in entries}) > 1:
            raise _mixed(name)
        starts, records = np.concatenate([each["batches"] for each in entries], axis=1)
        order, values = np.argsort(starts), [v for each in entries for v in each["values"]]
        if kinds == {"list"}:
            result[name] = _numbers_as_tensor([row for n in order for row in values[n]])
        elif kinds == {"tensor"} and all(each.ndim == 1 for each in values):
            result[name] = torch.cat([each.double() for each in values])[order].sum()
        else:
            batches = [batch for stacked in values for batch in stacked.unbind()]
            ordered = [batches[n] for n in order]
            if kinds == {"sum"}:
                _check_shapes(name, ordered)
                result[name] = sum(ordered[1:], ordered[0])
            else:
                result[name] = _rows(name, ordered, records[order].tolist())
    return result


def _is_sum_and_weight(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and getattr(value[0], "ndim", 1) == 0


def _kept(name: str, value: Any) -> tuple[str, Any]:
    """Copies, since a model may write to the same tensor again."""
    if isinstance(value, torch.Tensor):
        if value.ndim == 0:
            return "tensor", value.detach().clone()  # stays on the device until the pass ends
        return "tensor", _to_host(value)
    if isinstance(value, Sum):
        array = torch.as_tensor(value.value).detach()
        return "sum", array.to(
            torch.float64 if array.is_floating_point() else torch.int64, copy=True
        )
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return "list", value.tolist()
    if isinstance(value, Real | np.ndarray | np.bool_):
        return "tensor", torch.tensor(np.array(value, dtype=np.float64))
    if isinstance(value, list | tuple):
        return "list", map_tensors(list(value), _to_host)
    raise UserError(
        f"the task's output {name} is a {type(value).__name__}.\nReturn a number, a Sum of an "
        "array, or a tensor or a list with a row for each record."
    )


def _to_host(value: torch.Tensor) -> torch.Tensor:
    return value.detach().as_subclass(torch.Tensor).to("cpu", non_blocking=True, copy=True)


def _layout(value: torch.Tensor) -> tuple[Any, ...]:
    return value.shape, value.dtype, value.device


def _rows(name: str, batches: list[torch.Tensor], records: list[int]) -> Any:
    """One tensor or, if the rows differ in shape, a list of them."""
    ndim = max(each.ndim for each in batches)
    # A `squeeze()` takes the first dimension from a batch of one record.
    batches = [
        each[None] if count == 1 and each.ndim == ndim - 1 else each
        for each, count in zip(batches, records, strict=True)
    ]
    if any(each.ndim != ndim for each in batches):
        raise _mixed(name)
    if len({each.shape[1:] for each in batches}) == 1:
        return torch.cat(batches)
    return [row for each in batches for row in each.unbind()]


def _numbers_as_tensor(rows: list[Any]) -> Any:
    if not any(isinstance(row, torch.Tensor | np.ndarray) and row.ndim for row in rows):
        with suppress(TypeError, ValueError):
            if (tensor := torch.tensor(rows, dtype=torch.float64)).numel():
                return tensor
    return rows


def _check_plain(name: str, rows: list[Any]) -> None:
    try:
        without_numpy({name: rows})
    except UserError as error:
        raise UserError(
            f"the task's output {name} holds objects that ranks cannot send each other.\n"
            "Use tensors, numbers, text, lists and dicts."
        ) from error


def _check_shapes(name: str, arrays: list[torch.Tensor]) -> None:
    if len(shapes := {tuple(each.shape) for each in arrays}) > 1:
        raise UserError(f"the task's Sum {name} has several shapes: {sorted(shapes)}. Keep to one.")


def _mixed(name: str) -> UserError:
    return UserError(
        f"the task's output {name} is of another kind, or has other dimensions, in some batches "
        "than in others.\nReturn it in one form, with the records first."
    )
