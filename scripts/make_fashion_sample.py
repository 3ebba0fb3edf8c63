"""Cuts the bundled sample from the full Fashion-MNIST: the first images of each class.

apt-get install dataset-fashion-mnist
python scripts/make_fashion_sample.py
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from evenstep.sources.idx import read_idx

SAMPLE = Path(__file__).parents[1] / "src" / "evenstep_lab" / "fashion_sample"
IMAGES_PER_CLASS = {"train": 500, "t10k": 100}


def write_idx(path: Path, values: np.ndarray) -> None:
    header = struct.pack(f">HBB{values.ndim}I", 0, 0x08, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=SAMPLE)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for split, count in IMAGES_PER_CLASS.items():
        names = f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"
        images, labels = (read_idx(options.source / name) for name in names)
        firsts = [np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]
        kept = np.sort(np.concatenate(firsts))
        for name, values in zip(names, (images, labels), strict=True):
            write_idx(options.out / name, values[kept])
        print(f"{split}: {len(kept)} images")


if __name__ == "__main__":
    main()
