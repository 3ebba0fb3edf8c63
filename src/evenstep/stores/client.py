"""The connection to a bucket, and its errors in a few words.

The endpoint and the keys come from the environment alone. No message repeats what the server sent,
since that may hold a key.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

from evenstep.errors import UserError, missing_extra

_FIRST_CONTACT_SECONDS = 10.0
_users: set[int] = set()  # the process that has used obstore. A fork of it cannot
_reached: set[Any] = set()


class StoreError(UserError):
    """The store failed. That is not an OSError, so that no record is skipped for it."""


def patience() -> float:
    """For how many seconds a failing request is tried again."""
    text = os.environ.get("EVENSTEP_STORE_TIMEOUT", "180")
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UserError(f"EVENSTEP_STORE_TIMEOUT={text}, but it must be a number of seconds.")
    return float(text)


@contextmanager
def request(bucket: str, what: object) -> Iterator[Any]:
    """Gives the store of a URL such as s3://bucket. A missing object raises FileNotFoundError."""
    try:
        from obstore import exceptions
    except ImportError as error:
        raise missing_extra(f"the URL {what}", "remote") from error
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
        yield _store(*settings, seconds)
        _reached.add(settings)
    except exceptions.AlreadyExistsError:
        raise FileExistsError(what) from None
    except (exceptions.BaseError, FileNotFoundError) as error:
        raise _explained(error, bucket, what, seconds) from None


@cache
def _store(bucket: str, variables: tuple[tuple[str, str], ...], seconds: float) -> Any:
    from obstore.store import from_url

    found, options = dict(variables), dict[str, Any]()
    endpoint = found.get("AWS_ENDPOINT_URL_S3") or found.get("AWS_ENDPOINT_URL", "")
    if bucket.startswith("s3:"):
        options |= {"endpoint": endpoint} if endpoint else {}
        # With no keys, obstore would ask the cloud's metadata service for some.
        has_keys = found.keys() & {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"}
        if not has_keys and found.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            options["skip_signature"] = True
    retries: Any = {
        "max_retries": 1000,
        "retry_timeout": timedelta(seconds=seconds),
        "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=5)},
    }
    client: Any = {
        "allow_http": endpoint.startswith("http:"),
        "timeout": timedelta(seconds=max(seconds / 3, 2)),
    }
    return from_url(bucket, retry_config=retries, client_options=client, **options)


def _explained(error: Exception, bucket: str, what: object, seconds: float) -> Exception:
    text = str(error)
    if "NoSuchBucket" in text:
        return StoreError(f"the bucket {bucket} does not exist.\nCreate it, or correct the URL.")
    if isinstance(error, FileNotFoundError) or "404 Not Found" in text:
        return FileNotFoundError(2, "No such object", str(what))
    if re.search(r"40[13] (Forbidden|Unauthorized)|credential|169\.254", text):
        return StoreError(
            f"the store refuses access to {what}.\n"
            "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do there."
        )
    status = re.search(r"status code: (\d{3} [A-Za-z ]+)", text)
    if status is not None and status[1][0] in "34":
        return StoreError(f"the store answers {status[1]} for {what}.\nCheck AWS_REGION.")
    cause = f"it answers {status[1]}" if status else "there is no answer"
    return StoreError(
        f"the store has failed for {seconds:g} seconds at {what}: {cause}.\nCheck "
        "AWS_ENDPOINT_URL and the network. EVENSTEP_STORE_TIMEOUT sets the seconds to wait."
    )
