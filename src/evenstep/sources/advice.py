"""How the readers word their messages."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any


def listed(names: Iterable[object], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    texts = list(map(str, names))
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def setting(key: str, value: Any) -> str:
    """A config override, quoted so that it can be pasted into a shell."""
    return shlex.quote(f"{key}={_written(value)}")


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_written(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    text = str(value)
    is_plain = re.fullmatch(r"[A-Za-z_/*][\w/.*-]*", text, re.ASCII)
    is_keyword = text.lower() in ("null", "true", "false", "inf", "nan")
    return text if is_plain and not is_keyword else '"' + text.replace('"', '\\"') + '"'
