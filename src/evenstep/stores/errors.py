"""A store's errors in a few words. None repeats what the server sent, which may hold a key."""

import re

from evenstep.errors import UserError

_EXPIRED = "Renew AWS_SESSION_TOKEN, or use an AWS_PROFILE, whose keys are renewed by themselves."
# The first pattern that an error's text has gives the cause and the advice.
_REFUSALS = {
    r"keys cannot be had \((\w+)": (
        "no keys could be got for {what}: botocore raised {found}.\nCheck AWS_PROFILE. For SSO, "
        "run `aws sso login`."
    ),
    "NoSuchBucket": "the bucket {bucket} does not exist.\nCreate it, or correct the URL.",
    "ExpiredToken|TokenRefreshRequired": "the keys for {what} have expired.\n" + _EXPIRED,
    "RequestTimeTooSkewed": "the store refuses {what}: this machine's clock is wrong.\nSet it.",
    "redirect without LOCATION|301 Moved|AuthorizationHeaderMalformed": (
        "the bucket {bucket} is in another region.\nSet AWS_REGION to the bucket's."
    ),
    "empty path segment|illegal character sequence": (
        "a key under {what} has `//`, `/./` or `/../` in it, and so the folder cannot be listed."
        "\nRename or delete that object."
    ),
    "412 Precondition": "{what} changed while it was being read.\nTry again.",
    r"40[13] (?:Forbidden|Unauthorized)": (
        "the store refuses access to {what}.\nCheck AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY, and what they may do there."
    ),
    r"status code: ((?!404|408|429)[34]\d\d [A-Za-z ]+)": (
        "the store answers {found} for {what}.\nCheck AWS_REGION, and the keys' expiry."
    ),
}


class StoreError(UserError):
    """The store failed. That is not an OSError, so that no record is skipped for it."""


class NoKeys(Exception):
    """obstore passes on only its text."""


def explained(error: Exception, bucket: str, what: object, seconds: float) -> Exception:
    text = str(error)
    for pattern, message in _REFUSALS.items():
        if found := re.search(pattern, text):
            return StoreError(
                message.format(what=what, bucket=bucket, found=found[found.re.groups])
            )
    if isinstance(error, FileNotFoundError) or "404 Not Found" in text:
        return FileNotFoundError(2, "No such object", str(what))
    status = re.search(r"status code: (\d{3} [A-Za-z ]+)", text)
    cause = f"it answers {status[1]}" if status else "there is no answer"
    return StoreError(
        f"the store has failed for {seconds:g} seconds at {what}: {cause}.\nCheck "
        "AWS_ENDPOINT_URL and the network. EVENSTEP_STORE_TIMEOUT sets the seconds to wait."
    )
