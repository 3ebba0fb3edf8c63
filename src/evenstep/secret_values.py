"""Keeps secrets out of what a run writes.

A config holds one only as its placeholder, `${oc.env:NAME}`. The value is read when an object is
built, and from then on is struck from what the process prints.
"""

import os
import re
from collections.abc import Iterator
from typing import Any, TextIO, cast

from evenstep.errors import UserError

PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)(?:,(null|''))?\}")

_SECRET = re.compile(r"(^|_)(token|password|passwd|secret|(api|secret|access|private)_?key)$")
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(bos|eos|sos|eod|eot|pad|padding|unk|unknown|sep|cls|class|mask|blank|start|end|stop"
    r"|special|image|video|audio|placeholder|prefix|suffix|per|next|first|last)_token$"
)
_BRACKETED = re.compile(r"<.*>|\[.*\]")
_IN_A_URL = re.compile(r"://[^/\s:@]*:(?!\d+/)(\S+)@")  # which is not a port and a path
_IN_A_DSN = re.compile(r"(?i)(?:^|[\s;])(?:password|pwd) ?= ?('[^']+'|[^\s;]+)")
_IN_A_QUERY = re.compile(r"[?&]([\w-]+)=([^&#\s]+)")
_SHORTEST = 4  # striking out less would garble the text, and hide nothing
_revealed: set[str] = set()


def names_a_secret(name: str) -> bool:
    """As `hf_token` and `apiKey` do, and `tokenizer` and `eos_token` do not."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return _SECRET.search(words) is not None and _OF_A_VOCABULARY.search(words) is None


def is_secret_variable(name: str) -> bool:
    is_named = names_a_secret(name) or re.search("secret|password", name, re.IGNORECASE)
    return bool(is_named or secrets_in("", os.environ.get(name)))


def secrets_in(key: str, value: Any) -> list[str]:
    """The whole value if its key names a secret, and else the passwords of addresses in it."""
    if not isinstance(value, str):
        return [str(value)] if type(value) is int and key.lower().endswith("password") else []
    if value and names_a_secret(key) and not _BRACKETED.fullmatch(value):
        return [value]
    queried = _IN_A_QUERY.findall(value) if "://" in value else []
    signed = [
        v for k, v in queried if names_a_secret(k) or k.lower().endswith(("sig", "signature"))
    ]
    return _IN_A_URL.findall(value) + _IN_A_DSN.findall(value) + signed


def written_secrets(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Those that a config spells out, each with its dotted key."""
    if isinstance(tree, dict | list):
        for name, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from written_secrets(each, f"{key}.{name}".lstrip("."))
        return
    for secret in secrets_in(key.rpartition(".")[2], tree):
        if PLACEHOLDER.search(secret) is None:
            yield key, secret


def revealed(text: str, key: str) -> str | None:
    """The text with the variables' values for its placeholders."""

    def value_of(found: re.Match[str]) -> str:
        name, default = found.groups()
        if name not in os.environ and default is None:
            raise UserError(f"{key} needs the variable {name}, which is not set.\nExport it.")
        value = os.environ.get(name, "")
        _revealed.update(secrets_in("", value) or [value])
        return value

    whole = PLACEHOLDER.fullmatch(text)
    if whole and whole[2] == "null" and whole[1] not in os.environ:
        return None
    return PLACEHOLDER.sub(value_of, text)


def may_stand_for(text: Any, value: Any) -> bool:
    """Whether a text with placeholders gives this value under some values of its variables."""
    if not isinstance(text, str) or PLACEHOLDER.search(text) is None:
        return False
    pattern = ".*".join(map(re.escape, PLACEHOLDER.split(text)[::3]))
    return re.fullmatch(pattern, str(value), re.DOTALL) is not None


def scrubbed(text: str) -> str:
    for secret in sorted(_revealed, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return text


def scrubbing(stream: TextIO | None) -> TextIO | None:
    return None if stream is None else cast(TextIO, _Scrubbing(stream))


class _Scrubbing:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrubbed(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
