"""Large transfers, keys and refusals, against a real S3 server."""

import json
import random
import re
import sys
import time
from pathlib import Path

import pytest

from evenstep.errors import UserError
from evenstep.stores.url import Url
from support.files import put


def heads(store):
    """An earlier test's loader may still be reading from its own bucket."""
    return [head for head in store.heads if store.bucket in head]


def last_key(store):
    return re.search(r"Credential=([^/]+)/\d+/([^/]+)/", heads(store)[-1]).groups()


def test_a_large_object_moves_in_pieces_through_failures_and_broken_connections(store):
    url, content = Url.of(f"{store.url}/large"), random.Random(0).randbytes(40 * 2**20)
    Path("original").write_bytes(content)
    with Path("original").open("rb") as file:
        url.write(file)
    assert sum("partNumber" in head for head in heads(store)) == 5
    store.failing, store.cut_after = 0.2, 6 * 2**20
    url.download(Path("copy"))
    assert Path("copy").read_bytes() == content
    reads = [head for head in heads(store) if head.startswith("GET")]
    starts = [int(re.search(r"range: bytes=(\d+)", head)[1]) for head in reads]
    last_of_the_first = max(n for n, start in enumerate(starts) if start < 2**24)
    assert {0, 2**24, 2**25} <= set(starts[:last_of_the_first])  # so they ran side by side
    assert len(set(starts)) > 3 and all("if-match" in head for head in reads)
    assert store.bytes_read < 1.5 * len(content)  # no piece began again


def test_an_object_that_changes_under_a_download_is_never_mixed(store):
    (url := Url.of(f"{store.url}/large")).write(bytes(2 * 2**20))
    store.refusal, store.refusing = ("412 Precondition Failed", ""), "GET"
    with pytest.raises(UserError, match="changed while"):
        url.download(Path("copy"))
    assert not list(Path().iterdir())


@pytest.fixture
def profile(store, monkeypatch):
    """Nothing but a profile says where the store is, and which keys it takes."""
    for name in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(Path("config").absolute()))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("credentials").absolute()))
    monkeypatch.setenv("EVENSTEP_STORE_TIMEOUT", "0.9")
    text = f"[profile lab]\nregion=eu-west-1\nendpoint_url={store.variables['AWS_ENDPOINT_URL']}\n"
    return lambda more="": put("config", text + more)


@pytest.mark.parametrize("source", ["file", "process"])
def test_a_profiles_keys_are_used_and_renewed(store, profile, source):
    def issue(key):
        if source == "file":
            put("credentials", f"[lab]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
            return
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 60))
        keys = {"AccessKeyId": key, "SecretAccessKey": "dummy", "SessionToken": "dummy"}
        put("keys.json", json.dumps({"Version": 1, "Expiration": expiry, **keys}))

    put("helper.py", "print(open('keys.json').read())")
    profile(f"credential_process={sys.executable} helper.py\n" if source == "process" else "")
    url = Url.of(f"{store.url}/a")
    for key in ("first", "second"):
        issue(key)
        time.sleep(0.5)
        url.write(bytes(9 * 2**20))  # in parts, which other threads sign
        assert url.read_range(0, 2) == bytes(2) and url.parent.files()
        assert last_key(store) == (key, "eu-west-1")


def test_keys_that_cannot_be_had_are_explained_without_the_helpers_output(store, profile):
    url = Url.of(f"{store.url}/a")
    with pytest.raises(UserError, match=r"ProfileNotFound.*\nCheck AWS_PROFILE"):
        url.read_bytes()
    profile(f"credential_process={sys.executable} -c \"exit('hunter2')\"\n")
    with pytest.raises(UserError, match="CredentialRetrievalError") as raised:
        url.read_bytes()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        ("301 Moved Permanently", "PermanentRedirect", "another region.\nSet AWS_REGION"),
        ("400 Bad Request", "ExpiredToken", "have expired.\nRenew"),
        ("403 Forbidden", "RequestTimeTooSkewed", "clock is wrong"),
        ("403 Forbidden", "AccessDenied", "refuses access"),
    ],
)
def test_each_common_refusal_has_its_own_advice(store, status, code, advice):
    store.refusal = status, f"<Error><Code>{code}</Code></Error>"
    with pytest.raises(UserError, match=advice):
        Url.of(f"{store.url}/a").read_bytes()


def test_a_key_that_breaks_the_listing_is_explained(store):
    store.client().put_object(Bucket=store.bucket, Key="a//b", Body=b"x")
    with pytest.raises(UserError, match="has `//`"):
        Url.of(f"{store.url}/a").files()
