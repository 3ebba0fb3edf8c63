"""`checkpoint.remote`, against a real S3 server."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

from support.files import put
from support.runs import assert_same_run, contents, summary, weights
from toys.own import Events, Stoppable, node, own

RUN = "hydra.run.dir=run"


class Scored(Stoppable):
    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch)[0]}


@pytest.fixture
def toy():
    yield (
        *own(task=Scored, top={"callbacks": {"events": node(Events)}}),
        "schedule.checkpoint_every=2batches",
    )
    Events.at.clear()


def objects(store):
    client = store.client()
    listed = client.list_objects_v2(Bucket=store.bucket).get("Contents", [])
    keys = [each["Key"] for each in listed]
    return {key: client.get_object(Bucket=store.bucket, Key=key)["Body"].read() for key in keys}


def test_a_run_goes_on_from_its_mirror_with_the_same_bits(cli, interrupted, store, toy):
    cli("train", *toy, "hydra.run.dir=whole")
    store.failing, remote = 0.1, f"checkpoint.remote={store.url}/a"
    interrupted(3, "train", *toy, remote, RUN)
    shutil.rmtree("run")
    assert "was fetched from" in interrupted(2, "train", *toy, remote, RUN).out
    cli("resume", f"{store.url}/a", "hydra.run.dir=elsewhere")
    assert_same_run("elsewhere", "whole")
    assert "finished already" in cli("train", *toy, remote, RUN).out  # the mirror is ahead
    assert_same_run("run", "whole")
    assert store.failed > 3

    held = objects(store)
    assert held["a/checkpoints/last.pt"] == Path("elsewhere/checkpoints/last.pt").read_bytes()
    for content in [*held.values(), *contents("elsewhere").values()]:
        assert b"dummy-" not in content
    scores = [json.loads(cli("eval", run, "--json").out) for run in (f"{store.url}/a", "whole")]
    assert scores[0]["val/loss"] == scores[1]["val/loss"]


def test_kept_checkpoints_are_mirrored(cli, store, toy):
    remote = f"checkpoint.remote={store.url}/kept"
    cli("train", *toy, remote, "checkpoint.keep_every=3batches", "hydra.run.dir=run")
    scores = json.loads(cli("eval", f"{store.url}/kept", "--checkpoint=kept-step-3", "--json").out)
    assert scores["step"] == 3


def test_no_fork_or_other_run_writes_over_a_mirror(cli, refused, store, toy):
    url = f"{store.url}/a"
    cli("train", *toy, f"checkpoint.remote={url}", RUN)
    before, longer = objects(store), "schedule.length=12batches"
    cli("fork", "run", longer, "hydra.run.dir=fork")
    cli("fork", url, longer, "hydra.run.dir=remote_fork")
    assert_same_run("remote_fork", "fork")
    onto = f"checkpoint.remote={url}"
    assert "another experiment" in refused("fork", "run", longer, onto, "hydra.run.dir=a")
    assert "seed: 0 there, 1 now" in refused("train", *toy, "seed=1", onto, "hydra.run.dir=b")
    cli("train", *toy, "hydra.run.dir=twin")
    assert "another run" in refused("resume", "twin", longer, onto)
    inside = f"checkpoint.remote={url}/checkpoints"
    assert "is no mirror" in refused("train", *toy, inside, "hydra.run.dir=c")
    assert objects(store) == before


@pytest.mark.slow
def test_each_job_of_a_sweep_has_a_mirror_of_its_own(cli, store, toy):
    sweep = (
        "train",
        "-m",
        *toy,
        "seed=0,1",
        f"checkpoint.remote={store.url}/s",
        "hydra.sweep.dir=s",
    )
    cli(*sweep)
    jobs = {path.parent.name: summary(path.parent) for path in Path("s").glob("*/run.json")}
    held = objects(store)
    assert len(jobs) == 2
    assert jobs == {name: json.loads(held[f"s/{name}/summary.json"]) for name in jobs}
    shutil.rmtree("s")
    cli(*sweep)
    assert objects(store) == held


def test_a_run_stops_once_another_process_has_taken_its_mirror(refused, store, toy):
    def take():
        claim = json.loads(objects(store)["a/mirror.json"]) | {"attempt": "another"}
        store.client().put_object(Bucket=store.bucket, Key="a/mirror.json", Body=json.dumps(claim))

    Events.at[1] = take
    assert "another process" in refused("train", *toy, f"checkpoint.remote={store.url}/a", RUN)
    assert "a/checkpoints/last.pt" not in objects(store)


def test_a_store_that_goes_down_loses_no_training(cli, refused, store, toy, monkeypatch):
    monkeypatch.setenv("EVENSTEP_STORE_TIMEOUT", "0.2")
    train = ("train", *toy, f"checkpoint.remote={store.url}/a", RUN)
    Events.at[1] = lambda: setattr(store, "failing", 1)
    assert "its mirror is behind" in refused(*train)
    assert summary("run")["status"] == "finished"
    store.failing = 0
    assert "up to date now" in cli(*train).out
    Path("last.pt").write_bytes(objects(store)["a/checkpoints/last.pt"])
    assert torch.load("last.pt", weights_only=True)["step"] == 8


def test_what_is_wrong_with_a_store_is_said_before_training(refused, store, toy, monkeypatch):
    monkeypatch.setenv("EVENSTEP_STORE_TIMEOUT", "0.2")

    def message(url):
        found = refused("train", *toy, f"checkpoint.remote={url}", RUN)
        assert len(found) < 400 and not Path("run/metrics.jsonl").exists()
        return found

    assert "the bucket s3://nowhere does not exist" in message("s3://nowhere/a")
    assert "Write it as s3://" in message("bucket/a")
    assert "hunter2" not in message("s3://me:hunter2@bucket/a")
    store.refusal = "403 Forbidden", ""
    assert "AWS_ACCESS_KEY_ID" in message(f"{store.url}/a")
    store.refusal, store.failing = None, 1
    assert "503" in message(f"{store.url}/a")


def wide():
    return torch.nn.Sequential(torch.nn.Linear(4, 20_000), torch.nn.Linear(20_000, 3))


@pytest.mark.slow
def test_a_checkpoint_that_takes_ten_timeouts_to_move_is_mirrored_and_resumed(
    cli, store, monkeypatch
):
    monkeypatch.setenv("EVENSTEP_STORE_TIMEOUT", "2")
    train = (
        "train",
        *own(wide),
        "optimizer.lr=1e-5",
        "schedule.checkpoint_every=never",
        "dataset.val=null",
    )
    store.rate, started = 60_000, time.monotonic()
    assert "Waiting for the upload" in cli(*train, f"checkpoint.remote={store.url}/a", RUN).out
    assert Path("run/checkpoints/last.pt").stat().st_size / store.rate > 10 * 2
    cli("resume", f"{store.url}/a", "hydra.run.dir=again")
    assert time.monotonic() - started > 2 * 10 * 2  # so the proxy did hold both back
    store.rate = None
    for name in ("run", "again"):
        cli("resume", name, "schedule.length=10batches", "checkpoint.remote=null")
    assert_same_run("again", "run")


def test_a_lengthened_run_is_not_finished_in_its_mirror_until_it_is(cli, refused, store, toy):
    url, longer = f"{store.url}/a", "schedule.length=12batches"
    cli("train", *toy, f"checkpoint.remote={url}", RUN)
    store.refusal, store.refusing = ("403 Forbidden", ""), "PUT .*/(last|best).pt"
    assert "its mirror is behind" in refused("resume", "run", longer)
    store.refusal = None
    cli("resume", url, "hydra.run.dir=elsewhere")
    assert_same_run("elsewhere", "run")
    assert Path("elsewhere/checkpoints/finished-step-8.pt").exists()


def test_local_checkpoints_stay_until_the_mirrors_have_arrived(
    cli, interrupted, refused, store, toy
):
    train = ("train", *toy, f"checkpoint.remote={store.url}/a")
    interrupted(3, *train, RUN)
    cli(*train, "hydra.run.dir=elsewhere")
    put("run/checkpoints/teacher.pt", "mine"), put("run/media/talk.mp4", "mine")
    before = contents("run")
    store.refusal, store.refusing = ("403 Forbidden", ""), "GET .*/last.pt"
    assert "refuses access" in refused(*train, RUN)
    assert contents("run") == before
    store.refusal = None
    store.client().put_object(Bucket=store.bucket, Key="a/checkpoints/", Body=b"")
    store.client().put_object(Bucket=store.bucket, Key="a/checkpoints/shards/", Body=b"")
    cli(*train, RUN)
    torch.testing.assert_close(weights("run"), weights("elsewhere"), rtol=0, atol=0)
    assert Path("run/checkpoints/teacher.pt").exists() and Path("run/media/talk.mp4").exists()


@pytest.mark.parametrize("asked", [False, True])
def test_a_mirror_gets_only_the_runs_own_files_and_code_only_if_asked(cli, store, toy, asked):
    put("run/notes.txt", "private"), put("run/media/talk.mp4", "private")
    put(".env", "KEY=private\n"), put("unused.py", "KEY = 'private'\n")
    put(f"hook{asked}.py", "class Hook:\n    def after_step(self, context): 'private'\n")
    mirrored = (f"checkpoint.remote={store.url}/a", f"checkpoint.remote_code={asked}")
    cli("train", *toy, *mirrored, f"+callbacks.own._target_=hook{asked}.Hook", RUN)
    del sys.modules[f"hook{asked}"]
    leaks = [key for key, content in objects(store).items() if b"private" in content]
    assert leaks == ["a/code/hookTrue.py"] * asked


class Anchored(torch.nn.Module):
    def __init__(self, start_model):
        super().__init__()
        self.start_model = start_model

    def loss(self, model, batch):
        return (model(batch[0]) - self.start_model(batch[0]) - 1).square().sum(), len(batch[0])


def test_a_tasks_start_model_is_mirrored_with_the_checkpoints(cli, store):
    cli("train", *own(), "hydra.run.dir=parent")
    train = ("train", *own(task=Anchored), "parent.run=parent", "parent.take=weights")
    cli(*train, "optimizer.lr=0.01", f"checkpoint.remote={store.url}/a", RUN)
    shutil.rmtree("parent")
    cli("resume", f"{store.url}/a", "schedule.length=10batches", "hydra.run.dir=again")
    cli("resume", "run", "schedule.length=10batches", "checkpoint.remote=null")
    assert_same_run("again", "run")
