"""Lists the members of a tar shard, grouped by WebDataset's key."""

import os
import tarfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.sources.decoding import SUFFIXES, is_clutter


@dataclass(frozen=True)
class Member:
    """A file in a shard. In `in/a.rgb.png` the key is `in/a`, and the field is `rgb.png`."""

    name: str  # as the tar spells it
    key: str
    field: str
    position: int
    offset: int
    size: int
    content: bytes  # empty, unless it may be a label

    @property
    def suffix(self) -> str:
        """The name's last part, such as `png`."""
        return self.field.rpartition(".")[2].lower()

    @property
    def stem(self) -> str:
        """The name without its last part, such as `in/a.rgb`."""
        return f"{self.key}.{self.field}".rpartition(".")[0]


def has_ending(field: str, endings: Sequence[str]) -> bool:
    """Whether a member's field is one of `endings`, or ends with a dot and one of them."""
    return f".{field.lower()}".endswith(tuple(f".{each}" for each in endings))


def member_groups(
    path: Path, label_endings: Sequence[str], is_image: Callable[[Member], bool]
) -> list[tuple[int, list[Member]]]:
    """The members of each use of a key, and how often that key was used before.

    Args:
        path: The shard.
        label_endings: The members whose content to read.
        is_image: Whether a member can be a record's image.
    """
    by_key: dict[str, list[Member]] = {}
    for member in _members(path, label_endings):
        by_key.setdefault(member.key, []).append(member)
    return [use for group in by_key.values() for use in enumerate(_uses(path, group, is_image))]


def _members(path: Path, label_endings: Sequence[str]) -> list[Member]:
    members: list[Member] = []
    files: dict[str, tarfile.TarInfo] = {}
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for info in tar:
                parts = Path(info.name).parts
                if info.isdir() or not parts or any(map(is_clutter, parts)):
                    continue
                start, _, field = parts[-1].partition(".")
                # `tar` stores hard-linked copies only once.
                stored = files.get(info.linkname, info) if info.islnk() else info
                if not stored.isfile():
                    if info.name.lower().endswith(SUFFIXES):
                        raise _link_error(path, info.name)
                    continue
                files[info.name] = stored
                content = b""
                if has_ending(field, label_endings):
                    content = tar.extractfile(stored).read()  # type: ignore[union-attr]
                key, extent = "/".join([*parts[:-1], start]), (stored.offset_data, stored.size)
                members.append(Member(info.name, key, field, len(members), *extent, content))
            if file.seek(0, os.SEEK_END) < tar.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it is cut short")
    except (OSError, tarfile.TarError) as error:
        raise UserError(f"{path} is not a whole tar file: {error}.") from error
    return members


def _link_error(path: Path, name: str) -> UserError:
    return UserError(
        f"{path}/{name} is a link, and holds no data.\nPack the shard again with tar --dereference."
    )


def _uses(
    path: Path, members: list[Member], is_image: Callable[[Member], bool]
) -> list[list[Member]]:
    """Splits one key's members where a name comes again."""
    counts = Counter(member.field for member in members)
    if len(counts) == len(members):
        return [members]
    # As WebDataset reads it: a record's members are neighbours.
    runs = [[members[0]]]
    for member in members[1:]:
        is_next = member.position == runs[-1][-1].position + 1
        if is_next and all(member.field != each.field for each in runs[-1]):
            runs[-1].append(member)
        else:
            runs.append([member])
    has_image = [any(map(is_image, run)) for run in runs]
    is_even = len(set(counts.values())) == 1
    if all(has_image) and not (is_even and any(len(run) < len(counts) for run in runs)):
        return runs
    if not any(has_image):
        return runs
    unclear = (
        f"{path} uses the key {members[0].key} several times, and which label is whose does "
        "not show.\nGive each record a key of its own, or put its members next to each other."
    )
    if not is_even:
        raise UserError(unclear)
    refuse("files", unclear)
    # The nth of each name are then taken to belong together.
    by_field = ([member for member in members if member.field == field] for field in counts)
    return [list(use) for use in zip(*by_field, strict=True)]
