"""A task's predictions as the columns of a CSV or JSON Lines file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from evenstep.errors import UserError
from evenstep.reports.tables import write_csv
from evenstep.spreadsheets import read_csv
from evenstep.storage import write_text, writing_output

_NAMING = {"path", "record", "file", "loss"}  # columns that the task's predict does not decide


def prediction_columns(
    outputs: dict[str, Any], count: int, classes: list[str] | None, is_multi_label: bool
) -> dict[str, list[Any]]:
    """A row of numbers becomes a column for each. `label` and `prediction` get a `_name` too."""
    columns: dict[str, list[Any]] = {}
    names = dict(enumerate(classes or ()))
    for name, values in outputs.items():
        if getattr(values, "ndim", 1) == 0 or len(values) != count:
            raise UserError(f"the task's predict gave {name} without a row for each record.")
        if not isinstance(values, torch.Tensor):
            columns[name] = values
        elif values.ndim > 1:
            rows = values.flatten(1).T.tolist()
            headings = names if is_multi_label and len(rows) == len(names) else {}
            columns |= {f"{name}_{headings.get(n, n)}": row for n, row in enumerate(rows)}
        else:
            columns[name] = values.tolist()
            if names and name in ("label", "prediction") and not values.is_floating_point():
                columns[f"{name}_name"] = [names.get(label, "") for label in columns[name]]
    return columns


def write_columns(path: Path, columns: dict[str, Any]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=lambda value: value.tolist()).encode
    rows = zip(*columns.values(), strict=True)
    has_content = path.is_file() and path.stat().st_size
    if has_content and {*_columns_in(path)} - _NAMING != columns.keys() - _NAMING:
        raise UserError(
            f"{path} has other columns than these predictions, and would be replaced.\n"
            "Name another file, or delete that one."
        )
    if path.suffix != ".jsonl":
        plain = str | int | float | None
        cells = (
            [each if isinstance(each, plain) else encode(each) for each in row] for row in rows
        )
        write_csv(path, list(columns), cells)
        return
    lines = (encode(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
    with writing_output(path):
        write_text(path, "".join(lines))


def _columns_in(path: Path) -> list[str]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        first = file.readline(2**24)
    if path.suffix == ".jsonl":
        with suppress(ValueError, TypeError):
            return list(json.loads(first))
    return [name.removeprefix("'") for name in next(read_csv([first]))]
