"""Finds the files of each split, in a folder of tables or texts."""

import re
from collections.abc import Mapping
from pathlib import Path

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.sources.advice import listed
from evenstep.sources.decoding import is_clutter
from evenstep.sources.roots import existing_root, glob_in
from evenstep.sources.split_names import HELD_OUT, split_in, splits_of
from evenstep.sources.text.text_tables import suffix_of

KINDS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **{".parquet": "parquet", ".arrow": "arrow"},
}
_TOKEN_FILES = (".bin", ".npy")
# Beside tables, these are notes on the data.
_MARKUP = (".md", ".markdown", ".rst")
_UNREAD_TABLES = (".zst", ".bz2", ".xz", ".lz4", ".xlsx", ".xls")
_UNREAD_DOCUMENTS = (".pdf", ".docx", ".doc", ".epub", ".html", ".htm", ".tex", ".rtf", ".odt")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation)([-_.].*)?|dataset_(infos?|dict)\.json|state\.json",
    re.IGNORECASE,
)


def local_files(
    root: str, split: str, splits: Mapping[str, str | None] | None, takes_tokens: bool = False
) -> list[Path]:
    """A file is of the split that its name or folder says. If none says `train`, any other is."""
    top = existing_root(root, "tokens")
    if top.is_file():
        return [top] if split == "train" else []
    if splits is not None:
        if (pattern := splits.get(split)) is None:
            return []
        if not (names := glob_in(top, pattern, recursive=True)):
            raise UserError(f"dataset.splits.{split}={pattern} matches no file in {top}.")
        return [top / each for each in names]
    paths = _data_files(top, takes_tokens)
    named = splits_of([str(path.relative_to(top)) for path in paths], by_words=True)
    found: dict[str | None, list[Path]] = {}
    for path, own in zip(paths, named, strict=True):
        found.setdefault(own, []).append(path)
    if unclear := found.get(HELD_OUT) or ("train" in found and found.get(None)):
        raise UserError(
            f"{unclear[0]} may or may not be for training.\nName each split's files: "
            "'dataset.splits={train:train*.jsonl,val:val.jsonl}'"
        )
    if not {"train", None} & found.keys():
        raise UserError(f"dataset.root={top} holds no training files of {', '.join(KINDS)}.")
    return found.get(split) or (found.get(None, []) if split == "train" else [])


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in (*_TOKEN_FILES, ".idx")


def _data_files(top: Path, takes_tokens: bool) -> list[Path]:
    paths = [
        path
        for path in sorted(top.glob("**/*"))
        if suffix_of(path) in (*KINDS, *_UNREAD_TABLES, *_UNREAD_DOCUMENTS, *_TOKEN_FILES)
        if not any(map(is_clutter, path.relative_to(top).parts))
        if not _ABOUT_THE_DATA.fullmatch(path.name) and path.is_file()
    ]
    token_files = list(filter(is_token_file, paths))
    paths = [path for path in paths if suffix_of(path) not in _TOKEN_FILES]
    if takes_tokens and token_files:
        # The text that `train.bin` was made from often lies beside it.
        if not paths or (_names_train(token_files, top) and not _names_train(paths, top)):
            return token_files
    if any(KINDS.get(suffix_of(path), "text") != "text" for path in paths):
        paths = [path for path in paths if suffix_of(path) not in _MARKUP + _UNREAD_DOCUMENTS]
    if unread := [path for path in paths if suffix_of(path) not in KINDS]:
        refuse(
            "files",
            f"{listed(unread)} cannot be read, and would be left out.\nConvert them to one of "
            f"{', '.join(KINDS)}, or name the files to read with dataset.splits.",
        )
    return [path for path in paths if suffix_of(path) in KINDS]


def _names_train(paths: list[Path], top: Path) -> bool:
    return any(split_in(str(path.relative_to(top))) == "train" for path in paths)
