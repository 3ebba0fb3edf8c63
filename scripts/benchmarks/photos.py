"""Cuts an ImageNet-like folder of JPEGs from the photographs of Debian's `mate-backgrounds`."""

import io
import random
import sys
import tempfile
from pathlib import Path

from PIL import Image

SOURCE = Path("/usr/share/backgrounds/mate/nature")
_SIZES = [(500, 375)] * 5 + [(500, 333)] * 3 + [(375, 500)] * 2
_BYTES = 110_000


def photo_folder(count: int = 1536) -> Path:
    """Made once, and kept in the temporary folder. A class for each photograph."""
    root = Path(tempfile.gettempdir()) / f"evenstep-photos-{count}"
    if (root / "done").exists():
        return root
    if not (sources := sorted(SOURCE.glob("*.jpg"))):
        sys.exit(f"{SOURCE} has no photographs. Install the Debian package mate-backgrounds.")
    draws = random.Random(0)
    for source in sources:
        (folder := root / source.stem).mkdir(parents=True, exist_ok=True)
        whole = Image.open(source).convert("RGB")
        for number in range(count // len(sources)):
            (folder / f"{number}.jpg").write_bytes(_encoded(_cut(whole, draws)))
    (root / "done").touch()
    return root


def _cut(whole: Image.Image, draws: random.Random) -> Image.Image:
    width, height = draws.choice(_SIZES)
    zoom = draws.uniform(1.5, min(whole.width / width, whole.height / height))
    left = draws.uniform(0, whole.width - width * zoom)
    top = draws.uniform(0, whole.height - height * zoom)
    box = left, top, left + width * zoom, top + height * zoom
    return whole.resize((width, height), Image.Resampling.LANCZOS, box)


def _encoded(image: Image.Image) -> bytes:
    """At the quality that comes closest to ImageNet's mean file size."""
    versions = []
    for quality, subsampling in ((90, 2), (95, 2), (98, 2), (100, 2), (98, 0), (99, 0), (100, 0)):
        image.save(content := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
        versions.append(content.getvalue())
    return min(versions, key=lambda version: abs(len(version) - _BYTES))
