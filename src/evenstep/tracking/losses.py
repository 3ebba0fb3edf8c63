"""`losses.bin`: every step's own loss.

A line of JSON has the `format`, the `first_step` and the losses' `names`. A little-endian float64
for each name follows for each step. NaN stands for no loss, and infinity for any not finite.
"""

import json
import math
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from evenstep.storage import DamagedFile, require_format, write_text

FORMAT = 1
History = list[tuple[int, float]]  # steps, and their losses


@dataclass(frozen=True)
class Losses:
    first_step: int
    columns: dict[str, np.ndarray]  # by name, such as `train/loss`

    @classmethod
    def read(cls, path: Path) -> "Losses":
        """Empty for a run without the file."""
        with suppress(OSError, ValueError, DamagedFile), path.open("rb") as file:
            first_step, names = _header(file)
            content = file.read()
            count = len(content) // (8 * len(names)) * len(names)
            table = np.frombuffer(content, "<f8", count).reshape(-1, len(names))
            return cls(first_step, dict(zip(names, table.T, strict=True)))
        return cls(1, {})

    @property
    def last_step(self) -> int:
        return self.first_step - 1 + max(map(len, self.columns.values()), default=0)

    def at(self, step: int) -> dict[str, float]:
        if not self.first_step <= step <= self.last_step:
            return {}
        found = {name: float(each[step - self.first_step]) for name, each in self.columns.items()}
        return {name: loss for name, loss in found.items() if not math.isnan(loss)}

    def between(self, name: str, first: int, last: int) -> np.ndarray:
        return self.columns[name][first - self.first_step : last + 1 - self.first_step]


class LossFile:
    def __init__(self, path: Path, names: list[str], step: int, resumed: bool) -> None:
        """Steps after `step` are cut off, since the run will train them again."""
        header = None
        with suppress(OSError, ValueError, DamagedFile), path.open("rb") as file:
            header = _header(file) if resumed else None
        if header is None or header[0] > step + 1 or header[1] != names:
            content = {"format": FORMAT, "first_step": step + 1, "names": names}
            write_text(path, json.dumps(content) + "\n")
        self.file, self.width = path.open("r+b"), len(names)
        first_step, start = _header(self.file)[0], self.file.tell()
        kept = min((path.stat().st_size - start) // (8 * self.width), step + 1 - first_step)
        self.file.truncate(self.file.seek(start + 8 * self.width * kept))
        self.next_step = first_step + kept

    def append(self, histories: list[History]) -> None:
        """One for each name."""
        end = max((each[-1][0] + 1 for each in histories if each), default=self.next_step)
        values = [math.nan] * ((end - self.next_step) * self.width)
        for column, history in enumerate(histories):
            for step, loss in history:
                values[(step - self.next_step) * self.width + column] = loss
        self.file.write(struct.pack(f"<{len(values)}d", *values))
        self.file.flush()
        self.next_step = end

    def sync(self) -> None:
        os.fsync(self.file.fileno())


def _header(file: IO[bytes]) -> tuple[int, list[str]]:
    header = json.loads(file.readline(2**16))
    require_format(file.name, header, FORMAT)
    return header["first_step"], header["names"]
