"""The names that a run writes in its folder. Nothing else is deleted, replaced or mirrored."""

import re
from pathlib import Path

FOLDERS = ("checkpoints", "media", "tensorboard", "code")

_CODE = re.compile(r"code/.+\.py|code(-\d+)?\.diff")  # the second is in runs of 0.2.0
_APPENDED = re.compile(r"train\.log|tensorboard/events\.out\.tfevents\.[^/]+")
_REPLACED = re.compile(
    r"config\.yaml|(run|plan|summary)\.json|metrics\.jsonl|report\.html|batch\.png|trained_on\.npz"
    rf"|losses\.bin|packages(-\d+)?\.txt|{_CODE.pattern}"
    r"|checkpoints/(last|best|(finished-|kept-|shared-(best-)?)?step-\d+)\.pt|checkpoints/start_model\.pth"
    r"|checkpoints/shards/step-\d+-[0-9a-f]{8}/[^/]+"
    r"|media/.+/\d+\.(png|txt|csv)"
)


def is_own(name: str) -> bool:
    return is_replaced(name) or _APPENDED.fullmatch(name) is not None


def is_replaced(name: str) -> bool:
    """Whether a run may write over, or delete, a file of this name."""
    return _REPLACED.fullmatch(name) is not None


def is_code(name: str) -> bool:
    return _CODE.fullmatch(name) is not None


def own_files(top: Path, folders: tuple[str, ...] = FOLDERS) -> list[str]:
    paths = [*top.glob("*"), *(path for name in folders for path in (top / name).rglob("*"))]
    names = (path.relative_to(top).as_posix() for path in paths if path.is_file())
    return sorted(filter(is_own, names))
