"""Photos decoded once, down-sized, and kept in one memory-mapped file.

The file is the RGB pixels of all records, then a row of five little-endian int64 for each (offset,
height, width, and the original's height and width), then a SHA-256 of the sources' stamps.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from evenstep.cache import cache_path
from evenstep.errors import UserError
from evenstep.loaders.feed import usable_cores
from evenstep.sources.decoding import decode
from evenstep.sources.image_files import ImageFiles
from evenstep.sources.index import stamps
from evenstep.storage import replacing

FORMAT = 1
_ROW_BYTES, _STAMP_BYTES = 40, 32


class DecodedCache:
    def __init__(self, dataset: ImageFiles, short_side: int) -> None:
        """Builds the file unless it is there. Other ranks and jobs wait on a file lock."""
        self.dataset, self.short_side = dataset, short_side
        self.path = cache_path(f"decoded-v{FORMAT}", f"{dataset.identity()} {short_side}")
        self.stamp = hashlib.sha256(stamps(dataset.files()).tobytes()).digest()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock"):
                for partial in self.path.parent.glob(f".{self.path.name}.*.partial"):
                    partial.unlink()
                if not self._open():
                    self._build()
                    self._open()
        except OSError as error:
            raise UserError(
                f"loader.cache cannot be written to {self.path.parent}: {error.strerror}.\n"
                "Point the variable EVENSTEP_CACHE at a disk with room, or set loader.cache=null."
            ) from error

    def __getitem__(self, record: int) -> tuple[np.ndarray, tuple[int, int]]:
        """The HWC pixels, and the original's height and width."""
        start, height, width, *original = self._rows[record].tolist()
        pixels = self._content[start : start + height * width * 3]
        return pixels.reshape(height, width, 3), (original[0], original[1])

    def _open(self) -> bool:
        tail = len(self.dataset) * _ROW_BYTES + _STAMP_BYTES
        if not self.path.exists() or self.path.stat().st_size <= tail:
            return False
        self._content = np.asarray(np.memmap(self.path, np.uint8, "r"))
        self._rows = self._content[-tail:-_STAMP_BYTES].view("<i8").reshape(-1, 5)
        return self._content[-_STAMP_BYTES:].tobytes() == self.stamp

    def _build(self) -> None:
        count = len(self.dataset)
        rows = np.empty((count, 5), "<i8")
        bar = tqdm(desc="Filling loader.cache", total=count, unit=" photos", delay=1)
        with replacing(self.path) as file, ThreadPoolExecutor(usable_cores()) as pool, bar:
            for start in range(0, count, 256):
                records = range(start, min(start + 256, count))
                for record, (small, size) in zip(
                    records, pool.map(self._downsized, records), strict=True
                ):
                    rows[record] = file.tell(), small.height, small.width, *size
                    file.write(small.tobytes())
                bar.update(len(records))
            file.write(rows.tobytes() + self.stamp)

    def _downsized(self, record: int) -> tuple[Image.Image, tuple[int, int]]:
        image = decode(self.dataset.encoded(record), self.dataset.name_of(record))
        scale = min(self.short_side / min(image.size), 1)
        size = round(image.width * scale), round(image.height * scale)
        return image.resize(size, Image.Resampling.BICUBIC), (image.height, image.width)
