"""A proxy on loopback in front of an S3 server, which counts, delays and fails requests."""

import asyncio
import math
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

_REPLY = "HTTP/1.1 {}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}"
_START = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S* HTTP/1\.1\r\n")

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}


class Proxy:
    def __init__(self, port):
        self.reset()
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

    def reset(self):
        self.delay = 0.0  # seconds before each request
        self.failing = 0.0  # the share of the requests that get a 503
        self.rate = None  # bytes a second, for each connection and direction
        self.cut_after = None  # bytes of replies, after which a connection breaks
        self.refusal = None  # a status and a body, for the requests that `refusing` matches
        self.refusing = ""
        self.heads = []  # of the requests
        self.requests = self.failed = self.bytes_read = 0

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
                    self.heads.append(head := piece.partition(b"\r\n\r\n")[0].decode())
                    await asyncio.sleep(self.delay)
                    refusal = self.refusal if re.match(self.refusing, head) else None
                    if refusal or self._draws.random() < self.failing:
                        self.failed += 1
                        status, body = refusal or ("503 Service Unavailable", "")
                        answer.write(_REPLY.format(status, len(body), body).encode())
                        break
                await self._send(ask, piece)
        ask.close()
        await back
        self._open.remove(back)

    async def _pass_back(self, answered, answer):
        sent = 0
        with suppress(OSError):
            while sent < (self.cut_after or math.inf) and (piece := await answered.read(2**20)):
                self.bytes_read += len(piece)
                sent += len(piece)
                await self._send(answer, piece)
        answer.close()

    async def _send(self, writer, content):
        size = self.rate // 10 if self.rate else len(content)
        for at in range(0, len(content), size):
            writer.write(piece := content[at : at + size])
            await writer.drain()
            await asyncio.sleep(len(piece) / (self.rate or math.inf))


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
