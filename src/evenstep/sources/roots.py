"""Finds what `dataset.root` names, on a disk or in an object store."""

import glob
from pathlib import Path
from typing import cast

from evenstep.errors import UserError
from evenstep.stores.url import check_url, is_url


def existing_root(root: str | None, kind: str) -> Path:
    if root is None:
        raise UserError(f"dataset={kind} needs dataset.root=PATH.")
    if is_url(root):
        if kind not in ("shards", "manifest", "tokens"):
            raise UserError(
                f"dataset={kind} reads no URL.\nUse dataset=shards or manifest, or copy the files."
            )
        if not (url := check_url("dataset.root", root)).exists():
            raise UserError(f"dataset.root={url} does not exist.")
        return cast(Path, url)  # it has all that these readers ask of one
    if not (path := Path(root).expanduser().absolute()).exists():
        raise UserError(f"dataset.root={path} does not exist.")
    return path


def glob_in(folder: Path, pattern: str, recursive: bool = False) -> list[str]:
    """The names that match, in order. Unlike `Path.glob`, it takes an absolute pattern too."""
    if is_url(folder):
        return sorted(str(each.relative_to(folder)) for each in folder.glob(pattern))
    return sorted(glob.glob(pattern, root_dir=folder, recursive=recursive))  # noqa: PTH207
