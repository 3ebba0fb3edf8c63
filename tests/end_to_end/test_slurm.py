"""Against a real Slurm of one node. `make slurm-check` starts one and runs these."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.runs import ROOT, column, read_json, summary
from toys.running import EVENSTEP, HERE, TOY, Process, wait_until

pytestmark = pytest.mark.skipif("IN_NAMESPACE" not in os.environ, reason="needs make slurm-check")

SLOW = (*TOY, "task.pause=0.25", "launch.device=cpu")


def slurm(*command):
    variables = {"PYTHON": sys.executable, "PYTHONPATH": str(HERE.parent), "RANKS_PER_NODE": "2"}
    variables |= {"PET_LOCAL_ADDR": "127.0.0.1"}
    return subprocess.check_output(command, text=True, env=os.environ | variables).strip()


def submit(options, *overrides):
    """The script as it ships, but for what it asks of the machine."""
    if not Path("scripts").exists():
        Path("scripts").symlink_to(ROOT / "scripts")
    script = (ROOT / "scripts/slurm.sh").read_text().replace("#SBATCH --gpus-per-node=4\n", "")
    Path("job.sh").write_text(script)
    small = ("--parsable", "--nodes=1", "--cpus-per-task=2", *options.split())
    return slurm("sbatch", *small, "job.sh", *overrides)


def wait_for_the_queue():
    wait_until(lambda: not slurm("sleep", "1") and not slurm("squeue", "--noheader"), 900)


def assert_trained_each_step_once(run, steps, at_least_attempts):
    assert summary(run)["status"] == "finished"
    assert column(run, "step") == list(range(1, steps + 1))
    assert len(read_json(Path(run, "run.json"))["sittings"]) >= at_least_attempts


def test_the_script_saves_before_the_time_limit_and_is_requeued():
    job = submit("--time=2 --signal=B:USR1@60", *SLOW, "schedule.length=300batches")
    wait_for_the_queue()
    assert_trained_each_step_once(f"runs/slurm-{job}", 300, 2)
    assert "Traceback" not in Path(f"slurm-{job}.out").read_text()


def test_a_failure_at_start_up_is_not_requeued():
    job = submit("--time=2", *SLOW, "batch_size=0")
    wait_for_the_queue()
    shown = slurm("scontrol", "show", "job", job)
    assert "JobState=FAILED" in shown and "Restarts=0" in shown


def test_an_element_of_an_array_stops_and_is_requeued_alone():
    job = submit("--array=0-1 --time=20", *SLOW, "schedule.length=100batches")
    last = Path(f"runs/slurm-{job}")  # the last element has the array's own number
    wait_until(lambda: (last / "checkpoints/last.pt").exists())
    slurm("scancel", "--batch", "--signal=USR1", f"{job}_1")
    wait_for_the_queue()
    (other,) = set(Path("runs").iterdir()) - {last}
    assert_trained_each_step_once(last, 100, 2)
    assert len(read_json(other / "run.json")["sittings"]) == summary(other)["step"] / 100 == 1


def test_submitit_requeues_at_the_time_limit_and_reports_a_failed_job():
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=2"]
    launcher += ["hydra.launcher.signal_delay_s=60", "hydra.launcher.cpus_per_task=2"]
    swept = ("schedule.length=300batches", "dataset.train.size=0,36", "hydra.sweep.dir=sweep")
    output = Process(*EVENSTEP, "train", "-m", *SLOW, *launcher, *swept).finish(1, seconds=900)
    assert "1 of 2 job(s) finished" in output and "dataset.train is empty" in output
    assert_trained_each_step_once(next(Path("sweep").glob("*size-36*")), 300, 2)
