"""`dataset.root` as a URL gives the records of the same files on a disk."""

import shutil
from pathlib import Path

import pytest
import torch

from evenstep import Steps, UserError
from evenstep.augment import ResizedCrop
from evenstep.loaders import Threads
from evenstep.sources import manifest, tar_shards, tokens
from support.files import class_folders, encoded, listing, photo, put, tar
from support.runs import assert_same_run

QUICK = "augment.size=16 model.width=4 batch_size=8 schedule.length=6batches launch=cpu"


def shards(size=(48, 40)):
    for number, name in enumerate(["train-0", "train-1", "train-2", "val-0"]):
        images = {n: encoded(photo([number, n], size, n), quality=100) for n in range(8)}
        members = [
            member
            for n, image in images.items()
            for member in ((f"{name}_{n}.jpg", image), (f"{name}_{n}.cls", str(n % 3).encode()))
        ]
        tar(f"data/{name}.tar", members)


def table():
    paths = sorted(class_folders("data/images").rglob("*.jpg"))
    lines = [
        f"{path.relative_to('data')},{path.parent.name},{'train' if n % 3 else 'val'}\n"
        for n, path in enumerate(paths)
    ]
    put("data/labels.csv", "".join(["path,label,split\n", *lines]))


def assert_same_records(remote, local):
    assert listing(remote) == listing(local)
    assert [*map(remote.encoded, range(len(remote)))] == [*map(local.encoded, range(len(local)))]


@pytest.mark.parametrize(
    ("make", "dataset", "loader"),
    [
        (shards, "shards", "threads"),
        (table, "manifest", "threads"),
        pytest.param(shards, "shards", "workers", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_run_on_a_failing_store_is_the_local_one(cli, store, make, dataset, loader):
    make()
    url, store.failing = store.upload("data", store.bucket, "my data"), 0.1
    train = ("train", f"dataset={dataset}", f"loader={loader}", "loader.workers=1", *QUICK.split())
    cli(*train, "dataset.root=data", "hydra.run.dir=local")
    cli(*train, f"dataset.root={url}", "hydra.run.dir=remote")
    assert_same_run("remote", "local")
    assert store.failed
    cli("resume", "local", f"dataset.root={url}", "schedule.length=7batches")


@pytest.mark.parametrize("pattern", ["train-{0..2}.tar", "train-*.tar", "train-1.tar", ""])
def test_patterns_match_as_on_a_disk(store, pattern):
    shards()
    url = store.upload("data", store.bucket, "data")
    assert_same_records(tar_shards(f"{url}/{pattern}"), tar_shards(f"data/{pattern}"))


def test_a_manifest_may_be_the_root(store):
    table()
    url = store.upload("data", store.bucket, "data")
    assert_same_records(manifest(f"{url}/labels.csv", "val"), manifest("data/labels.csv", "val"))


def test_shards_are_indexed_once_and_only_what_is_trained_on_is_fetched(store):
    shards((500, 375))
    url = store.upload("data", store.bucket, "data")
    tar_shards(url)
    assert store.bytes_read < sum(each.stat().st_size for each in Path("data").iterdir()) / 3
    store.bytes_read = 0
    dataset = tar_shards(url)
    assert len(list(Steps(dataset, 4, "4epochs", augment=ResizedCrop(16), loader=Threads))) == 24
    fetched, local = store.bytes_read, tar_shards("data")
    assert 4 <= fetched / sum(len(local.encoded(n)) for n in range(24)) < 4.4

    tar("data/train-1.tar", [("new.jpg", encoded(photo(0))), ("new.cls", b"1")])
    store.upload("data", store.bucket, "data")
    assert_same_records(tar_shards(url), tar_shards("data"))


def test_the_cache_spares_requests_and_keeps_its_size(store, monkeypatch):
    shards((500, 375))
    url, local = store.upload("data", store.bucket, "data"), tar_shards("data")
    for gigabytes, spared in ((1, [24]), (0.0005, range(2, 12))):
        monkeypatch.setenv("EVENSTEP_CACHE", str(cache := Path(f"cache{gigabytes}").absolute()))
        assert_same_records(tar_shards(url, cache_gb=gigabytes), local)
        again, store.requests = tar_shards(url, cache_gb=gigabytes), 0
        assert_same_records(again, local)
        assert 24 - store.requests in spared
        assert next(cache.rglob("*.sqlite")).stat().st_size <= gigabytes * 1e9 + 8192


@pytest.mark.parametrize("packing", ["stream", "documents"])
def test_documents_and_token_files_give_the_same_rows(store, packing):
    pytest.importorskip("datasets")
    put("texts/train.jsonl", "\n".join(f'{{"text": "line {n**3}"}}' for n in range(50)))
    local = tokens("bytes", 16, root="texts", packing=packing)
    shutil.copytree(local.cache.folder, "tokens/train")
    records = list(range(len(local)))[::-1]
    for folder in ("texts", "tokens"):
        remote = tokens(
            "bytes", 16, root=store.upload(folder, store.bucket, folder), packing=packing
        )
        torch.testing.assert_close(remote.gather(records), local.gather(records))


def test_a_store_that_stays_down_is_not_an_unreadable_record(store, monkeypatch):
    shards()
    monkeypatch.setenv("EVENSTEP_STORE_TIMEOUT", "0.2")
    dataset = tar_shards(store.upload("data", store.bucket, "data"))
    with pytest.raises(UserError, match="does not exist"):
        tar_shards(f"{store.url}/other")
    store.failing = 1
    with pytest.raises(UserError, match=r"the store has failed for 0\.2 seconds"):
        dataset.skip_unreadable()
