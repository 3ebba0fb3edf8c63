"""Real launchers, real signals."""

import os
import signal
import sys
from pathlib import Path

import pytest

from support.runs import ROOT, assert_same_run, checkpoint, read_json, rows, summary
from support.store import free_port
from toys.running import EVENSTEP, STANDALONE, TOY, Process, has_rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc"),
]

NOISY = (*TOY, "model.noisy=true", "schedule.checkpoint_every=3batches")
ENDLESS = (*TOY, "schedule.length=100000batches", "task.pause=0.02", "hydra.run.dir=run")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Two launches at once, into default folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("launched"))
        for process in [Process(*EVENSTEP, "train", *NOISY, "launch.nproc=2") for _ in range(2)]:
            assert process.finish().count("Plan\n") == 1
    return sorted((folder / "runs").iterdir())


def test_two_launches_at_once_get_two_folders_and_give_one_result(launched):
    first, second = launched
    assert read_json(first / "plan.json")["world_size"] == 2
    assert_same_run(first, second)


def test_the_users_own_torchrun_gives_the_same_run_in_one_folder_despite_a_restart(launched):
    command = (*STANDALONE, "--nproc-per-node=2", "--max-restarts=1", "-m", "evenstep", "train")
    output = Process(*command, *NOISY, TOY_TROUBLE="SIGKILL 8 1").finish()
    (run,) = Path("runs").iterdir()
    assert "at step 6" in output and [path.name for path in run.glob("*.log")] == ["train.log"]
    assert_same_run(run, launched[0])


def node(port, is_head, **variables):
    variables = {"NODES": "2", "HEAD": f"127.0.0.1:{port}", "RANKS_PER_NODE": "1"} | variables
    variables |= {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
    variables["RDZV_CONF"] = f"is_host={is_head}"
    return Process(ROOT / "scripts/torchrun.sh", *NOISY, **variables)


def test_two_nodes_give_the_run_of_two_ranks_and_a_late_head_is_waited_for(launched):
    port = free_port()
    early = node(port, is_head=False)
    node(port, is_head=False, JOIN_SECONDS="3").finish(1)  # one that does not wait has given up
    nodes = [early, node(port, is_head=True)]
    assert "".join(each.finish() for each in nodes).count("Finished") == 1
    (run,) = Path("runs").iterdir()
    assert_same_run(run, launched[0])


@pytest.mark.parametrize("victim", [0, 1])
def test_two_nodes_rejoin_after_a_kill_that_the_other_does_not_notice(launched, victim):
    port, trouble = free_port(), {"TOY_TROUBLE": f"SIGKILL 8 {victim}", "TOY_OTHERS": "wait"}
    restarts = {"MAX_RESTARTS": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
    nodes = [node(port, is_head, **trouble, **restarts) for is_head in (True, False)]
    assert "Resuming" in "".join(each.finish() for each in nodes)
    (run,) = Path("runs").iterdir()
    assert_same_run(run, launched[0])


@pytest.mark.parametrize(("name", "advice"), [("SIGKILL", "memory"), ("SIGABRT", "NCCL")])
def test_a_rank_that_dies_while_the_other_waits_ends_the_run_with_its_cause(name, advice):
    trouble = {"TOY_TROUBLE": f"{name} 3 1", "TOY_OTHERS": "wait"}
    Process(*EVENSTEP, "train", *ENDLESS, "launch.nproc=2", **trouble).finish(1)
    assert f"rank 1 was killed by {name}" in summary("run")["error"]
    assert advice in summary("run")["error"]


def test_the_collective_timeout_ends_a_wait_for_a_rank_that_is_stuck_in_validation():
    keys = ("launch.nproc=2", "launch.collective_timeout=8seconds", "hydra.run.dir=run")
    output = Process(*EVENSTEP, "train", *NOISY, *keys, TOY_TROUBLE="stuck 1").finish(1)
    assert "waited for launch.collective_timeout=8seconds" in output and "Traceback" not in output
    assert summary("run")["status"] == "failed"


def test_a_killed_rank_is_restarted_from_the_checkpoint(launched):
    overrides = ("launch.nproc=2", "launch.max_restarts=1", "hydra.run.dir=run")
    output = Process(*EVENSTEP, "train", *NOISY, *overrides, TOY_TROUBLE="SIGKILL 8 0").finish()
    assert "Restart 1 of 1" in output
    assert_same_run("run", launched[0])


def test_a_rank_that_raises_stops_the_others_and_its_error_comes_first():
    process = Process(*EVENSTEP, "train", *ENDLESS, "launch.nproc=2", TOY_TROUBLE="raise 3 1")
    after_the_plan = process.finish(1).partition("Writing to run\n")[2]
    assert after_the_plan.startswith("Traceback") and after_the_plan.count("Traceback") == 1
    assert summary("run")["status"] == "failed" and "toy's own error" in summary("run")["error"]


@pytest.mark.parametrize("trouble", ["raise", "die"])
def test_a_worker_that_raises_or_dies_stops_every_rank_and_its_record_is_named(trouble):
    broken = (f"+dataset.train.trouble={trouble}", "+dataset.train.at=17", "loader.workers=1")
    output = Process(*EVENSTEP, "train", *ENDLESS, *broken, "launch.nproc=2").finish(1)
    assert "training record 17" in output


@pytest.mark.parametrize(("name", "nproc"), [("SIGTERM", 2), ("SIGUSR1", 2), ("SIGINT", 1)])
def test_a_signal_saves_and_exits_75_and_spends_no_restart(name, nproc):
    launch = (f"launch.nproc={nproc}", f"launch.max_restarts={nproc - 1}", "loader.workers=1")
    process = Process(*EVENSTEP, "train", *ENDLESS, *launch)
    process.wait_until(has_rows("run", 3))
    # A cluster signals every process, and a user only the first.
    for pid in process.family() if name == "SIGTERM" else [process.popen.pid]:
        os.kill(pid, getattr(signal, name))
    output = process.finish(75)
    assert "evenstep resume run" in output and "Restart" not in output
    assert summary("run")["status"] == "interrupted"
    assert checkpoint("run")["step"] == summary("run")["step"] == rows("run")[-1]["step"]


def test_sigkill_of_the_launcher_leaves_no_process_and_a_live_folder_is_refused(refused):
    process = Process(*EVENSTEP, "train", *ENDLESS, "launch.nproc=2", "loader.workers=1")
    process.wait_until(has_rows("run", 3))
    assert "in use by a live run" in refused("train", *ENDLESS)
    assert len(process.family()) >= 5
    process.popen.kill()
    process.finish(-signal.SIGKILL)
    assert checkpoint("run")["step"] == rows("run")[-1]["step"]


def test_a_second_ctrl_c_exits_at_once_in_the_middle_of_a_step():
    process = Process(
        *EVENSTEP, "train", *ENDLESS, "task.pause=1000", "task.seen=seen", "launch.nproc=2"
    )
    process.wait_until(Path("seen.1").exists)

    def interrupt():
        process.popen.send_signal(signal.SIGINT)
        return process.popen.poll() is not None

    process.wait_until(interrupt)
    process.finish(130)


def test_torchrun_with_multirun_is_refused_with_the_right_command():
    command = (*STANDALONE, "--nproc-per-node=2", "-m", "evenstep", "train", "--multirun")
    assert "evenstep train --multirun seed=1,2 launch.nproc=2" in Process(
        *command, "seed=1,2"
    ).finish(1)
    assert not Path("sweeps").exists()


def test_a_run_under_random_kills_ends_as_the_unbroken_one():
    output = Process(sys.executable, ROOT / "scripts/faults.py", "--faults=1", "--seed=3").finish()
    assert "After 1 faults" in output and "identical" in output
