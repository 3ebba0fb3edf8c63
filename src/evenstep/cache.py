"""The one folder for all that can be made again: indexes, tokens, decoded photos and downloads."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path


def cache_path(kind: str, identity: str) -> Path:
    """`kind` ends in its format's version, and `identity` changes whenever the content would."""
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]
    return Path(os.environ.get("EVENSTEP_CACHE") or _default_folder()) / f"{kind}-{digest}"


def _default_folder() -> Path:
    with suppress(RuntimeError):
        if (folder := user_cache_path("evenstep")).is_absolute():
            return folder
    return Path("/.cache/evenstep")  # for a user without a home, to whom containers give /
