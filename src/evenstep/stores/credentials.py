"""S3's keys, region and endpoint, from where AWS's own tools find them.

botocore walks the standard chain: variables, profiles, SSO, assumed roles, and a container's or an
instance's role. obstore asks again every so often, so keys that expire during a run are renewed.
"""

import os
from datetime import datetime, timedelta, timezone
from typing import Any

from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from evenstep.stores.errors import NoKeys


def s3_options(seconds_to_keep: float) -> dict[str, Any]:
    """Arguments of obstore's store. Without keys it reads a public bucket."""
    provider = _Provider(seconds_to_keep)
    try:
        session = Session()
        profile = session.get_scoped_config()
        endpoints = (os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"))
        options = {
            "region": os.environ.get("AWS_REGION") or session.get_config_variable("region"),
            "endpoint": next(filter(None, endpoints), profile.get("endpoint_url")),
        }
        provider.found = session.get_credentials()
    except (BotoCoreError, ClientError) as error:
        raise _no_keys(error) from None
    signing = {"credential_provider": provider} if provider.found else {"skip_signature": True}
    return {name: value for name, value in options.items() if value} | signing


class _Provider:
    refresh_threshold = timedelta(0)  # obstore's own five minutes would ask at every request

    def __init__(self, seconds_to_keep: float) -> None:
        self.lifetime = timedelta(seconds=seconds_to_keep)
        self.found: Any = None

    def __call__(self) -> dict[str, Any]:
        try:
            if not isinstance(self.found, RefreshableCredentials):  # a tool may rewrite the file
                self.found = Session().get_credentials() or self.found
            keys = self.found.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            raise _no_keys(error) from None
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(timezone.utc) + self.lifetime,
        }


def _no_keys(error: Exception) -> NoKeys:
    """Without its text, which may repeat what a helper program printed."""
    return NoKeys(f"the keys cannot be had ({type(error).__name__})")
