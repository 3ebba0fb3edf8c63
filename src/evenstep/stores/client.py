"""The connection to a bucket, and how long it waits."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any

from evenstep.errors import UserError, missing_extra
from evenstep.stores.errors import NoKeys, explained

_FIRST_CONTACT_SECONDS = 10.0
_SECONDS_TO_KEEP_KEYS = 60.0
_SLOWEST_UPLOAD = 4096  # bytes a second, for each request
_users: set[int] = set()  # the process that has used obstore. A fork of it cannot
_reached: set[Any] = set()


def patience() -> float:
    """For how many seconds a failing request is tried again."""
    text = os.environ.get("EVENSTEP_STORE_TIMEOUT", "180")
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UserError(f"EVENSTEP_STORE_TIMEOUT={text}, but it must be a number of seconds.")
    return float(text)


@contextmanager
def request(bucket: str, what: object, sends: int = 0) -> Iterator[Any]:
    """Gives the store of a URL such as s3://bucket. A missing object raises FileNotFoundError.

    `sends` is the most bytes that one request will carry.
    """
    if not _is_installed():
        raise missing_extra(f"the URL {what}", "remote")
    from obstore.exceptions import BaseError

    _users.add(os.getpid())
    if len(_users) > 1:
        raise UserError(
            f"{what} is read in a forked process, where obstore would hang.\n"
            "Give the DataLoader multiprocessing_context='spawn', or set loader.workers=0."
        )
    settings = bucket, tuple(sorted(each for each in os.environ.items() if "AWS_" in each[0]))
    # A store that has never answered is more likely a wrong address than a passing fault.
    seconds = patience() if settings in _reached else min(patience(), _FIRST_CONTACT_SECONDS)
    try:
        yield _store(*settings, seconds, _seconds_to_send(sends))
        _reached.add(settings)
    except (BaseError, FileNotFoundError, NoKeys) as error:
        raise explained(error, bucket, what, seconds) from None


@cache
def _is_installed() -> bool:
    return all(map(find_spec, ("obstore", "botocore")))


def _seconds_to_send(size: int) -> int:
    """An upload shows no progress until it ends. Few values, since each makes a client."""
    return 2 ** math.ceil(math.log2(size / _SLOWEST_UPLOAD)) if size > _SLOWEST_UPLOAD else 0


@cache
def _store(bucket: str, variables: object, seconds: float, seconds_to_send: int) -> Any:
    from obstore.store import from_url

    kept = min(_SECONDS_TO_KEEP_KEYS, patience() / 3)
    options = _s3_options(variables, kept) if bucket.startswith("s3:") else {}
    retries: Any = {
        "max_retries": 1000,
        "retry_timeout": timedelta(seconds=seconds),
        "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=5)},
    }
    silence = timedelta(seconds=max(seconds / 3, 2))
    client: Any = {
        "allow_http": options.get("endpoint", "").startswith("http:"),
        "connect_timeout": silence,
        "read_timeout": silence + timedelta(seconds=seconds_to_send),
        "timeout": timedelta(days=30),  # it covers a whole transfer, however well that goes
    }
    return from_url(bucket, retry_config=retries, client_options=client, **options)


@cache
def _s3_options(_variables: object, seconds_to_keep: float) -> dict[str, Any]:
    from evenstep.stores.credentials import s3_options

    return s3_options(seconds_to_keep)
