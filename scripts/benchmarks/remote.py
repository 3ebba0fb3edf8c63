"""Photos from an S3 server on this machine, with 20 ms added to each request."""

import io
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import peers
from measuring import compare, rate
from peers import BATCH, CORES
from photos import photo_folder
from PIL import Image
from torch.utils.data import DataLoader

from evenstep import Steps
from evenstep.augment import ResizedCrop
from evenstep.loaders import Threads
from evenstep.sources import tar_shards

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.store import KEYS, Proxy, free_port, serving

_SHARDS, _SECONDS = 16, 4


def _write(folder: Path) -> float:
    """As tar shards and in litdata's format. Returns a photo's mean size."""
    from litdata.streaming import Cache

    photos = list(photo_folder().glob("*/*.jpg")) * 4
    random.Random(0).shuffle(photos)
    (folder / "shards").mkdir(), (folder / "chunks").mkdir()
    for shard in range(_SHARDS):
        with tarfile.open(folder / f"shards/train-{shard}.tar", "w", dereference=True) as tar:
            for number, path in enumerate(photos[shard::_SHARDS]):
                tar.add(path, f"{shard}_{number}.jpg")
                (label := tarfile.TarInfo(f"{shard}_{number}.cls")).size = 1
                tar.addfile(label, io.BytesIO(b"%d" % (number % 2)))
    cache = Cache(str(folder / "chunks"), chunk_bytes="64MB")
    for number, path in enumerate(photos):
        cache[number] = {"jpg": path.read_bytes()}
    cache.done(), cache.merge()
    return sum(path.stat().st_size for path in photos) / len(photos)


def _ours(root: str, length: str = "100epochs") -> Any:
    return Steps(tar_shards(root), BATCH, length, augment=ResizedCrop(), loader=Threads)


def _transformed(sample: dict[str, Any]) -> Any:
    return peers.photo_steps()(Image.open(io.BytesIO(sample["jpg"])).convert("RGB"))


def _webdataset() -> Any:
    import boto3
    import webdataset

    signed = partial(boto3.client("s3").generate_presigned_url, "get_object")
    urls = [signed({"Bucket": "data", "Key": f"shards/train-{n}.tar"}) for n in range(_SHARDS)]
    dataset = webdataset.WebDataset(urls, resampled=True, shardshuffle=False).shuffle(1000)
    return DataLoader(
        dataset.map(_transformed), BATCH, num_workers=CORES, multiprocessing_context="fork"
    )


def _litdata() -> Any:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"  # it has no public switch for this
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    dataset = StreamingDataset(
        "s3://data/chunks",
        tempfile.mkdtemp(),
        shuffle=True,
        storage_options=options,
        transform=_transformed,
    )
    return StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=CORES, multiprocessing_context="fork"
    )


def _rate(make: Callable[[], Any]) -> float:
    return rate(make(), BATCH, _SECONDS)


def _cpu_time(root: str) -> float:
    """For an image of one epoch, in this process alone."""
    steps, start = _ours(root, "1epoch"), time.process_time()
    count = BATCH * sum(1 for _ in steps)
    return 1000 * (time.process_time() - start) / count


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, since this one runs the proxy."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _fetched(proxy: Proxy, folder: Path, size: float) -> float:
    """By a whole run on two ranks, to the bytes that it trains on."""
    run = "dataset=shards dataset.root=s3://data/shards augment.size=16 model.width=4 launch=cpu"
    run += f" launch.nproc=2 batch_size={BATCH} schedule.length=24batches"
    proxy.bytes_read = 0
    command = [
        sys.executable,
        "-m",
        "evenstep",
        "train",
        *run.split(),
        f"hydra.run.dir={folder}/run",
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return proxy.bytes_read / (24 * BATCH * size)


def photos(rounds: int) -> None:
    if not shutil.which("weed"):
        print("\n`remote` needs SeaweedFS's `weed` on the PATH. conda-forge has it.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"], os.environ["EVENSTEP_CACHE"] = scratch, f"{scratch}/cache"
        (data := Path(scratch, "data")).mkdir()
        size, port = _write(data), free_port()
        os.environ |= KEYS  # the server makes its one account from them
        server = ["weed", "server", f"-dir={scratch}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        with serving(
            [*server, "-master.telemetry=false", "-s3", f"-s3.port={port}"], port
        ) as proxy:
            os.environ |= proxy.variables
            proxy.client().create_bucket(Bucket="data")
            for name in ("shards", "chunks"):
                proxy.upload(data / name, "data", name)
            time.sleep(2)  # an index is kept only of files that have settled
            proxy.delay, roots = 0.02, {"local": str(data / "shards"), "remote": "s3://data/shards"}
            makers = {f"evenstep, {name}": partial(_ours, root) for name, root in roots.items()}
            makers |= {"webdataset": _webdataset, "litdata": _litdata}
            timed = {name: partial(_apart, _rate, make) for name, make in makers.items()}
            compare("Photos from tar shards (images a second)", timed, "evenstep, local", rounds)
            timed = {name: partial(_apart, _cpu_time, root) for name, root in roots.items()}
            compare("Without the server and the proxy (ms of CPU an image)", timed, "local", 2)
            print(
                f"\nFetched, to the bytes trained on: {_fetched(proxy, Path(scratch), size):.3f}x"
            )
        del os.environ["TMPDIR"], os.environ["EVENSTEP_CACHE"]
