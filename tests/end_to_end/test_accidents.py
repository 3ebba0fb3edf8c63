"""Hangs, signals, full disks and lost files end in a short message and a true status."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from support.files import put
from support.runs import ROOT, assert_same_run, checkpoint, contents, read_json, summary
from toys.own import Blobs, Stoppable, own
from toys.running import EVENSTEP, HERE, TOY, Process, has_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
slow = pytest.mark.slow

RUN = "hydra.run.dir=run"
ENDLESS = (*TOY, "schedule.length=100000batches", "task.pause=0.02")


def misbehave(where):
    """TOY_FAULT is `where what rank`. It strikes only before the first restart."""
    place, what, rank = os.environ.get("TOY_FAULT", "- - -").split()
    is_first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if (place, rank) != (where, os.environ.get("RANK", "0")) or not is_first_try:
        return
    Path("struck").touch()
    if what == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if what == "nccl":
        raise RuntimeError("NCCL error in: somewhere\nLast error:\nthe real cause")
    time.sleep(1000)


class Faulty(Stoppable):
    def loss(self, model, batch):
        if self.calls == 5:
            misbehave("task")
        return super().loss(model, batch)


class FaultyData(Blobs):
    def __getitem__(self, record):
        if record == 30:
            misbehave("data")
        return super().__getitem__(record)


def faulty(fault, *overrides):
    overrides = (
        *own(task=Faulty, data=FaultyData),
        "schedule.checkpoint_every=2batches",
        *overrides,
    )
    return Process(*EVENSTEP, "train", *overrides, RUN, TOY_FAULT=fault)


@slow
@pytest.mark.parametrize(
    ("fault", "overrides", "said"),
    [
        ("task hang 0", "launch.nproc=1", "rank 0 made no progress"),
        ("task freeze 1", "launch.nproc=2 launch.max_restarts=2", "rank 1 made no progress"),
        ("data hang 0", "loader.workers=1", "workers last began the record(s) 30"),
    ],
)
def test_sigterm_ends_a_run_that_hangs(fault, overrides, said):
    process = faulty(fault, *overrides.split())
    process.wait_until(lambda: Path("struck").exists() and Path("run/checkpoints/last.pt").exists())
    time.sleep(2)  # a worker hangs a step or two before the run needs its records
    process.popen.terminate()
    output = process.finish(1)
    assert said in output and "Restart" not in output and "Traceback" not in output
    assert summary("run")["status"] == "failed" and said in summary("run")["error"]


@slow
def test_the_time_limit_ends_a_run_that_hangs():
    assert "could not save" in faulty("task hang 0", "launch.time_limit=10seconds").finish(1)


@slow
def test_the_stall_limit_names_who_is_stuck_and_a_restart_finishes_the_run():
    options = ("launch.nproc=2", "launch.stall_limit=15seconds", "launch.max_restarts=1")
    output = faulty("task hang 1", *options).finish()
    assert "rank 1 made no progress for launch.stall_limit=15seconds. It is in misbehave" in output
    assert output.count("Error") == 1 and "at step 4" in output and summary("run")["step"] == 8


@slow
def test_an_nccl_error_is_shown_whole_and_once_and_is_in_the_log():
    output = faulty("task nccl 1", "launch.nproc=2").finish(1)
    for text in (output, Path("run/train.log").read_text()):
        assert text.count("Last error:\nthe real cause") == text.count("Traceback") == 1
        assert "lost" not in text


def test_a_crashs_traceback_is_in_the_log(cli, monkeypatch):
    monkeypatch.setenv("TOY_TROUBLE", "raise 3 0")
    cli("train", *TOY, RUN, status=1)
    assert 'raise ZeroDivisionError("the toy' in Path("run/train.log").read_text()


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR2"])
def test_a_hangup_and_submitits_signal_save_and_stop(cli, monkeypatch, name):
    monkeypatch.setenv("TOY_TROUBLE", f"{name} 3 0")
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        cli("train", *TOY, RUN, status=75)
        assert checkpoint("run")["step"] == 3
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        cli("resume", "run", status=0 if name == "SIGHUP" else 75)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_resume_that_changes_compile_says_what_changes(cli, interrupted):
    interrupted(3, "train", *own(), RUN)
    put(
        "run/config.yaml",
        Path("run/config.yaml").read_text().replace("compile: false", "compile: true"),
    )
    assert "dropout's draws" in cli("resume", "run", "compile=false").out


@pytest.mark.parametrize("trouble", ["SIGTERM 3 0", "raise 8 0"])
def test_a_run_whose_checkpoints_were_removed_is_refused(cli, refused, monkeypatch, trouble):
    monkeypatch.setenv("TOY_TROUBLE", trouble)
    cli("train", *TOY, RUN, status=75 if "SIG" in trouble else 1)
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert "would erase its metrics" in refused("resume", "run") and contents("run") == before


@pytest.mark.slow
def test_a_run_that_never_saved_starts_again(cli, monkeypatch):
    cli("train", *TOY, "hydra.run.dir=whole")
    monkeypatch.setenv("TOY_TROUBLE", "raise 3 0")
    cli("train", *TOY, RUN, status=1)
    monkeypatch.delenv("TOY_TROUBLE")
    cli("resume", "run")
    assert_same_run("run", "whole")


class Meddling(Stoppable):
    def loss(self, model, batch):
        if self.calls == 5 and (what := os.environ.get("TOY_MEDDLE")):
            for thread in threading.enumerate():  # or its files would get in the way of rmtree
                if thread.name == "evenstep-save":
                    thread.join()
            if what == "move":
                Path("run").rename("moved")
            else:
                shutil.rmtree("run")
            if what == "replace":
                shutil.copytree("other", "run")
        return super().loss(model, batch)


@pytest.mark.parametrize("what", ["delete", "replace", "move"])
def test_a_run_whose_folder_is_taken_away_stops_and_writes_nothing_there(
    cli, refused, monkeypatch, what
):
    cli("train", *own(task=Meddling), "hydra.run.dir=other")
    monkeypatch.setenv("TOY_MEDDLE", what)
    message = refused("train", *own(task=Meddling), RUN)
    monkeypatch.delenv("TOY_MEDDLE")
    assert Path("run").exists() == (what == "replace")
    if what == "replace":
        assert sorted(contents("run").values()) == sorted(contents("other").values())
    if what != "move":
        assert "was deleted while the run was using it" in message
        return
    assert "evenstep resume moved" in message and summary("moved")["status"] == "failed"
    cli("resume", "moved")
    assert_same_run("moved", "other")


@pytest.mark.parametrize("limit", [20, 600, 4000])
def test_a_full_disk_at_any_write_gives_a_short_message_and_a_true_status(
    cli, refused, interrupted, limit
):
    """A limit on the size of files hits the summary, the config, or at last the metrics."""
    overrides = (*own(), "schedule.log_every=1batch", "schedule.length=40batches")
    overrides += ("schedule.checkpoint_every=never", "schedule.validate_every=never")
    cli("train", *overrides, "hydra.run.dir=whole")
    interrupted(3, "train", *overrides, RUN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        message = refused("resume", "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Make room" in message and summary("run")["status"] in ("failed", "interrupted")
    cli("resume", "run")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("name", ["summary.json", "plan.json", "metrics.jsonl"])
@pytest.mark.parametrize("damage", [b"", b'\0\0{"st\n', b'{"step": "x"}\n[1]\n'])
def test_a_damaged_file_does_not_keep_a_run_from_resuming(cli, interrupted, name, damage):
    overrides = (*own(), "schedule.log_every=1batch")
    interrupted(3, "train", *overrides, RUN)
    put(f"run/{name}", damage)
    said = cli("resume", "run").out
    assert name in said or name == "plan.json"
    assert summary("run")["status"] == "finished" and "finished" in cli("report", "run").out


def test_a_report_counts_damaged_lines(cli):
    cli("train", *TOY, RUN)
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    put("run/metrics.jsonl", "".join([*lines[:3], '{"step": 4, "train/loss": "x"}\n', *lines[4:]]))
    assert "1 damaged line(s)" in cli("report", "run").out


class Dying:
    def __init__(self, size):
        self.blobs = Blobs(size)

    def __len__(self):
        return len(self.blobs)

    def __iter__(self):
        for record in range(len(self)):
            if record == 20:
                os.kill(os.getpid(), signal.SIGKILL)
            yield self.blobs[record]


@slow
def test_a_killed_worker_of_an_iterable_gets_a_short_message():
    output = Process(*EVENSTEP, "train", *own(data=Dying), "loader.workers=1", RUN).finish(1)
    assert "a loader worker died" in output and "Traceback" not in output


# Sweeps


def jobs(folder="sweep"):
    return sorted(path.parent for path in Path(folder).glob("*/run.json"))


SWEEP = ("train", "-m", "hydra.sweep.dir=sweep")


@pytest.mark.slow
def test_a_report_never_averages_different_experiments_as_seeds(cli):
    for momentum in (0.9, 0.5):
        overrides = own(optimizer={"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": momentum})
        table = cli(*SWEEP, *overrides, "seed=0,1").out.partition("confidence interval.\n")[2]
    heading, *rows = (line.split() for line in table.splitlines()[:3])
    assert heading[0] == "setting" and heading[-3:] == ["runs", "last:", "mean"]
    assert [(row[0], row[-2]) for row in rows] == [
        ("optimizer.momentum=0.5", "2"),
        ("optimizer.momentum=0.9", "2"),
    ]


@pytest.mark.slow
def test_other_workers_retrain_no_job_but_a_key_that_is_swept_always_counts(cli):
    cli(*SWEEP, *TOY, "seed=0,1", "loader.workers=0")
    before = {job: contents(job) for job in jobs()}
    cli(*SWEEP, *TOY, "seed=0,1", "loader.workers=1")
    assert {job: contents(job) for job in jobs()} == before
    cli(*SWEEP, *TOY, "loader.workers=0,1")
    assert len(jobs()) == 3
    cli("train", "-m", *TOY, "launch.time_limit=1hour,2hours", "hydra.sweep.dir=other")
    assert len(jobs("other")) == 2


def test_a_run_needs_no_stdout(cli):
    with redirect_stdout(None):
        cli("train", *TOY, "hydra.run.dir=run")
    assert "Finished at step" in Path("run/train.log").read_text()


@slow
def test_head_does_not_end_a_sweep():
    command = [*EVENSTEP, *SWEEP, *TOY, "seed=0,1"]
    variables = os.environ | {"PYTHONPATH": str(HERE.parent)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as sweep:
        sweep.stdout.readline()
        sweep.stdout.close()
    assert sweep.returncode == 0 and [summary(job)["status"] for job in jobs()] == ["finished"] * 2


@slow
def test_a_launcher_that_a_config_file_picks_reports_failed_jobs():
    pytest.importorskip("submitit")
    shutil.copytree(HERE / "conf", "conf")
    chosen = "# @package _global_\ndefaults: [toy, override /hydra/launcher: submitit_local]\n"
    put("conf/experiment/far.yaml", chosen + "hydra: {launcher: {timeout_min: 9}}\n")
    overrides = ("--config-dir=conf", "experiment=far")
    output = Process(*EVENSTEP, *SWEEP, *overrides, "dataset.train.size=0,20").finish(1)
    assert "1 of 2 job(s) finished" in output and "dataset.train is empty" in output
    assert Path("sweep/.submitit").is_dir()
    assert "No job was started" in Process(*EVENSTEP, *SWEEP, *overrides, "batch_size=8,0").finish(
        1
    )


@slow
def test_a_sweeper_plugin_keeps_the_launcher_plugin():
    pytest.importorskip("submitit")
    plugins = ("hydra/sweeper=two_seeds", "hydra/launcher=submitit_local")
    path = f"PYTHONPATH={HERE.parent}:{HERE / 'plugins'}"
    Process("env", path, *EVENSTEP, *SWEEP, *TOY, *plugins).finish()
    logs = "".join(path.read_text() for path in Path("sweep/.submitit").glob("*/*.out"))
    assert logs.count("Finished at step 12") == len(jobs()) == 2


@slow
@pytest.mark.parametrize("cause", ["signal", "time limit"])
def test_under_submitit_a_job_that_stops_early_is_requeued(cause):
    pytest.importorskip("submitit")
    limit = ("launch.time_limit=6seconds", "task.pause=0.6") if cause == "time limit" else ()
    trouble = {"TOY_TROUBLE": "SIGUSR2 7 0"} if cause == "signal" else {}
    Process(*EVENSTEP, *SWEEP, *TOY, *limit, "hydra/launcher=submitit_local", **trouble).finish()
    (job,) = jobs()
    assert summary(job)["status"] == "finished" and len(read_json(job / "run.json")["sittings"]) > 1


# scripts/slurm.sh, with three small scripts in the place of Slurm's commands

STAND_INS = {
    "srun": 'echo $$ > step; echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" > grace; exec "$@"',
    "scancel": 'echo "scancel $*" >> calls; kill -TERM "$(cat step)"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*" >> calls; fi',
}


def allocation(*overrides):
    for name, line in STAND_INS.items():
        put(f"bin/{name}", f"#!/usr/bin/env bash\n{line}\n").chmod(0o755)
    if not Path("scripts").exists():
        Path("scripts").symlink_to(ROOT / "scripts")
    job = str(os.getpid())
    variables = {"SLURM_JOB_ID": job, "SLURM_ARRAY_JOB_ID": job, "SLURM_ARRAY_TASK_ID": "3"}
    variables |= {"SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "1", "RUN_DIR": "run"}
    variables |= {
        "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
    }
    return Process(
        "scripts/slurm.sh", *overrides, RANKS_PER_NODE="1", PET_LOCAL_ADDR="127.0.0.1", **variables
    )


@slow
def test_the_slurm_script_requeues_its_own_element_but_not_after_a_failure_at_start_up():
    process = allocation(*ENDLESS)
    process.wait_until(has_rows("run", 2))
    process.popen.send_signal(signal.SIGUSR1)
    assert "Traceback" not in process.finish() and Path("grace").read_text() == "120\n"
    element = f"{os.getpid()}_3"
    expected = f"scancel --signal=TERM {element}\nscontrol requeue {element}\n"
    assert Path("calls").read_text() == expected and summary("run")["status"] == "interrupted"

    allocation(*ENDLESS, "batch_size=0").finish(1)
    assert Path("calls").read_text() == expected

    assert "Traceback" not in allocation(*ENDLESS, "launch.time_limit=1second").finish()
    assert Path("calls").read_text().count("requeue") == 2
