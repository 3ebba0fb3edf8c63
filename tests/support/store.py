"""A proxy on loopback in front of an S3 server, which counts, delays and fails requests."""

import asyncio
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_FAILURE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_START = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S* HTTP/1\.1\r\n")

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}


class Proxy:
    """Set `delay` in seconds, `failing` as a share of the requests, or `refusing`."""

    def __init__(self, port):
        self.delay, self.failing, self.refusing = 0.0, 0.0, False
        self.requests = self.failed = self.bytes_read = 0
        self._port, self._draws = port, random.Random(0)
        self._open = set()  # asyncio holds its tasks only weakly
        self._loop = asyncio.new_event_loop()
        server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}",
            **KEYS,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def client(self):
        import boto3

        keys = {name.lower(): value for name, value in KEYS.items()}
        return boto3.client(
            "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{self._port}", **keys
        )

    def upload(self, folder, bucket, prefix):
        client = self.client()
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            key = f"{prefix}/{path.relative_to(folder)}"
            client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return f"s3://{bucket}/{prefix}"

    async def _serve(self, asked, answer):
        answered, ask = await asyncio.open_connection("127.0.0.1", self._port, limit=2**20)
        self._open.add(back := asyncio.ensure_future(self._pass_back(answered, answer)))
        with suppress(OSError):
            while piece := await asked.read(2**20):
                if _START.match(piece):
                    self.requests += 1
                    await asyncio.sleep(self.delay)
                    if self.refusing or self._draws.random() < self.failing:
                        self.failed += 1
                        answer.write(_REFUSAL if self.refusing else _FAILURE)
                        break
                ask.write(piece)
                await ask.drain()
        ask.close()
        await back
        self._open.remove(back)

    async def _pass_back(self, answered, answer):
        with suppress(OSError):
            while piece := await answered.read(2**20):
                self.bytes_read += len(piece)
                answer.write(piece)
                await answer.drain()
        answer.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, port):
    """Runs a server, and gives a proxy for it once it listens."""
    quiet = subprocess.DEVNULL
    server = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, env=os.environ)
    try:
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            assert server.poll() is None, f"{command} has ended"
            time.sleep(0.05)
        yield Proxy(port)
    finally:
        server.kill()
        server.wait()


def moto():
    port = free_port()
    return serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port)
