"""The files that a project started from: the base of the three-way merge in `evenstep upgrade`."""

import hashlib
import json
import lzma
from pathlib import Path, PurePosixPath

from evenstep.errors import UserError
from evenstep.storage import require_format

FORMAT = 1
NAME = ".evenstep-base.json.xz"

Files = dict[str, bytes]  # by path in the project


def packed(files: Files) -> bytes:
    """A binary file is never merged, so its hash is enough."""
    texts = {name: content.decode() for name, content in files.items() if b"\0" not in content}
    hashes = {name: _hash(content) for name, content in files.items() if name not in texts}
    content = {"format": FORMAT, "texts": texts, "hashes": hashes}
    return lzma.compress(json.dumps(content, sort_keys=True).encode(), preset=2)


def unpacked(content: bytes, path: Path) -> Files:
    """A binary file's content is its hash: see `with_binaries`."""
    try:
        found = json.loads(lzma.decompress(content))
    except (OSError, ValueError, lzma.LZMAError) as error:
        raise UserError(
            f"{path} is missing or damaged, and says what the project started from.\n"
            "Restore it from the project's git history."
        ) from error
    require_format(path, found, FORMAT)
    files = {name: each.encode() for name, each in (found["texts"] | found["hashes"]).items()}
    for name in map(PurePosixPath, files):
        if name.is_absolute() or {"..", ".git"} & {*name.parts}:
            raise UserError(f"{path} names {name}, which is not a file of the project.")
    return files


def with_binaries(base: Files, *others: Files) -> Files:
    """Puts back each binary file that one of the others still has unchanged."""
    known = {_hash(each).encode(): each for files in others for each in files.values()}
    return {name: known.get(content, content) for name, content in base.items()}


def _hash(content: bytes) -> str:
    return f"\0{hashlib.sha256(content).hexdigest()}"
