"""Real wandb, offline or against a stand-in on loopback, and real TensorBoard files."""

import json
import logging
import shlex
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from support.runs import column, summary
from toys.own import node, own
from toys.running import TOY

WANDB = (*TOY, "logger=wandb")


def wandb_records(folder):
    """An offline file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        content, at, message = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            _, length, kind = struct.unpack_from("<IHB", content, at)
            message += content[at + 7 : at + 7 + length]
            at += 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(message)
                message = b""


def of_kind(folder, kind):
    return [getattr(record, kind) for record in wandb_records(folder) if record.HasField(kind)]


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(folder, name):
    rows = [as_dict(each.item) for each in of_kind(folder, "history")]
    return [(row["step"], row[name]) for row in rows if name in row]


@pytest.mark.slow
def test_a_sweep_has_a_wandb_run_for_each_job_and_a_failed_one_is_marked(cli):
    cli("train", "-m", *WANDB, "+dataset.train.at=999,3", "hydra.sweep.dir=my_sweep", status=1)
    (good,), (bad,) = Path("my_sweep").glob("*at-999*"), Path("my_sweep").glob("*at-3*")
    (run,), (other,) = of_kind(good, "run"), of_kind(bad, "run")
    assert (run.run_group, run.display_name) == ("my_sweep", "+dataset.train.at=999")
    assert run.run_id != other.run_id
    assert as_dict(run.config.update)["dataset"]["train"]["size"] == 36
    assert [of_kind(job, "exit")[0].exit_code for job in (good, bad)] == [0, 1]
    assert "records" in {metric.step_metric for metric in of_kind(good, "metric")}
    final = as_dict(item for each in of_kind(good, "summary") for item in each.update)
    assert final["best/val/accuracy"] == summary(good)["best"]["val/accuracy"]


@pytest.mark.slow
def test_two_ranks_log_one_run_whose_curves_go_on_after_a_crash(cli, monkeypatch):
    monkeypatch.setenv("TOY_TROUBLE", "raise 8 0")
    cli("train", *WANDB, "hydra.run.dir=run", status=1)
    monkeypatch.delenv("TOY_TROUBLE")
    cli("resume", "run", "launch.nproc=2")
    first, second = of_kind("run", "run")
    assert first.run_id == second.run_id
    steps, losses = zip(*history("run", "train/loss"), strict=True)
    assert steps == tuple(range(1, 13)) and losses == pytest.approx(
        column("run", "train/loss"), abs=1e-5
    )


@pytest.mark.parametrize("trouble", ["no key", "refuses", "never answers"])
@pytest.mark.slow
def test_wandb_in_trouble_goes_on_offline_and_says_how_to_sync(cli, monkeypatch, trouble):
    over = threading.Event()

    class StandIn(BaseHTTPRequestHandler):
        def do_POST(self):
            over.wait() if trouble == "never answers" else self.send_error(401)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("NETRC", "absent")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        if trouble != "no key":
            monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        try:
            printed = cli("train", *WANDB, "logger.wandb.timeout=3", "hydra.run.dir=run").out
        finally:
            over.set()
            server.shutdown()
    assert "wandb sync" in printed and len(history("run", "train/loss")) == 12


@pytest.mark.slow
def test_tensorboard_and_wandb_log_side_by_side(cli):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli("train", *TOY, "logger=[wandb,tensorboard]", "hydra.run.dir=run")
    points = events.EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [point.step for point in points] == column("run", "records")
    assert [point.value for point in points] == pytest.approx(column("run", "train/loss"))
    assert [loss for _, loss in history("run", "train/loss")] == column("run", "train/loss")


@pytest.mark.slow
def test_wandb_takes_its_project_from_the_variable_and_marks_a_stopped_run_as_preempted(
    cli, monkeypatch
):
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setenv("TOY_TROUBLE", "SIGTERM 8 0")
    cli("train", *WANDB, "hydra.run.dir=run", status=75)
    monkeypatch.delenv("WANDB_PROJECT")
    printed = cli("resume", "run").out
    assert [run.project for run in of_kind("run", "run")] == ["mine", "mine"]
    assert len(of_kind("run", "preempting")) == 1
    assert [each.exit_code for each in of_kind("run", "exit")] == [75, 0]

    words = shlex.split(printed.partition("To upload: ")[2].splitlines()[0])
    done = subprocess.run(
        [sys.executable, "-m", *words, "--dry-run"], capture_output=True, text=True
    )
    assert "Would sync 2 run(s)" in done.stdout + done.stderr


class Pictures:
    def after_validation(self, context, metrics):
        context.log_image("pictures", torch.rand(3, 1, 4, 4))
        context.log_text("words", "<b>bold</b>")
        context.log_table("rows", [{"a": 1}])


@pytest.mark.slow
def test_media_reach_wandb_and_tensorboard(cli):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    overrides = own(top={"callbacks": {"pictures": node(Pictures)}})
    cli("train", *overrides, "logger=[wandb,tensorboard]", "hydra.run.dir=run")
    board = events.EventAccumulator("run/tensorboard").Reload()
    assert [each.step for each in board.Images("pictures")] == [32, 64]
    assert {"words/text_summary", "rows/text_summary"} <= {*board.Tags()["tensors"]}
    for name, kind in {"pictures": "image", "words": "html", "rows": "table"}.items():
        assert history("run", f"{name}/_type") == [(4, f"{kind}-file"), (8, f"{kind}-file")]
    assert "&lt;b&gt;" in next(Path("run/wandb").rglob("words*.html")).read_text()
    assert [step for step, _ in history("run", "val/loss")] == [4, 8]


@pytest.mark.slow
def test_mlflow_gets_one_run_with_each_point_once_across_a_crash(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    mlflow = pytest.importorskip("mlflow")
    run = "train", *TOY, "logger=mlflow", "schedule.checkpoint_every=4batches", "hydra.run.dir=run"
    monkeypatch.setenv("TOY_TROUBLE", "raise 7 0")
    cli(*run, status=1)
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    experiments = [client.get_experiment_by_name("evenstep").experiment_id]
    assert [found.info.status for found in client.search_runs(experiments)] == ["FAILED"]
    monkeypatch.delenv("TOY_TROUBLE")
    assert "is now off" not in cli(*run).out
    (found,) = client.search_runs(experiments)
    assert (found.info.status, found.data.params["batch_size"]) == ("FINISHED", "8")
    points = client.get_metric_history(found.info.run_id, "train/loss")
    expected = zip(range(8, 97, 8), column("run", "train/loss"), strict=True)
    assert sorted((point.step, point.value) for point in points) == list(expected)


class Chatty:
    def on_start(self, context):
        logging.getLogger(__name__).info("from my own code")
        library = logging.getLogger("library")
        for level, text in ((logging.INFO, "chatter"), (logging.WARNING, "trouble")):
            library.handle(library.makeRecord("library", level, torch.__file__, 1, text, (), None))


def test_the_console_has_each_lines_own_loss_and_no_librarys_chatter(cli, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # pytest's own
    overrides = *own(top={"callbacks": {"chatty": node(Chatty)}}), "hydra.run.dir=run"
    printed = cli(
        "train", *overrides, "schedule.validate_every=3batches", "schedule.log_every=2batches"
    )
    assert "from my own code" in printed.err and "trouble" in printed.err
    assert "chatter" not in printed.err and "chatter" in Path("run/train.log").read_text()
    losses = struct.unpack("<8d", Path("run/losses.bin").read_bytes()[-64:])
    for step in (3, 6):
        assert f"step {step}/8, epoch {step / 4:.2f}, loss {losses[step - 1]:.4f}," in printed.out
