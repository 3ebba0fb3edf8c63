import uuid

import pytest

from support.store import moto


@pytest.fixture(scope="session")
def _server():
    pytest.importorskip("obstore"), pytest.importorskip("moto")
    with moto() as proxy:
        yield proxy


@pytest.fixture
def store(_server, monkeypatch):
    """A proxy with no faults yet, and a new bucket under `url`."""
    for name, value in _server.variables.items():
        monkeypatch.setenv(name, value)
    _server.reset()
    _server.bucket = uuid.uuid4().hex
    _server.url = f"s3://{_server.bucket}"
    _server.client().create_bucket(Bucket=_server.bucket)
    return _server
