"""`metrics.jsonl`: one JSON object a line."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def finite(row: Row) -> Row:
    """JSON has no NaN or infinity, so they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def each_row(path: Path) -> Iterator[Row]:
    """Leaves out a line that is being written, or that a crash cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from (row for line in file if (row := _parse(line)) is not None)


def read_rows(path: Path) -> list[Row]:
    return list(each_row(path))


def count_damaged_lines(path: Path) -> int:
    """The last line does not count, since it may still be being written."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        return sum(line.endswith(b"\n") and _parse(line) is None for line in file)


def last_step(path: Path) -> int | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**16))
        rows = [row for line in file if (row := _parse(line)) is not None]
    return rows[-1]["step"] if rows else None


class MetricsFile:
    def __init__(self, path: Path, keep_until_step: int | None) -> None:
        """Rows after the checkpoint's step are cut off, since the run will write them again."""
        self.file = path.open("a+b", buffering=0)
        self.file.truncate(0 if keep_until_step is None else self._length_until(keep_until_step))

    def append(self, row: Row) -> None:
        line = json.dumps(row).encode() + b"\n"
        while line:  # on a disk that is nearly full, only a second write raises
            line = line[self.file.write(line) :]

    def extend(self, row: Row) -> None:
        """Adds to the last row, which is of the same step."""
        self.file.seek(start := self._length_until(row["step"] - 1))
        earlier = _parse(self.file.read()) or {}
        self.file.truncate(start)
        self.append(earlier | row)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _length_until(self, step: int) -> int:
        if os.fstat(self.file.fileno()).st_size == 0:
            return 0
        # From the end, so that a long run resumes as fast as a short one.
        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if (row := _parse(content[start:end])) is not None and row["step"] <= step:
                    break
                end = start
        return end


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
        return None
    return row if all(isinstance(each, int | float | None) for each in row.values()) else None
