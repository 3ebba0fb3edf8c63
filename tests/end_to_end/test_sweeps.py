import csv
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml

from evenstep.config.compose import compose_dry
from evenstep.config.request import read_request
from evenstep.config.sweep_syntax import jobs_to_check
from evenstep.runs.pruning import study_storage
from evenstep.sweeps import slots as module
from evenstep.tracking.run_folder import RunFolder
from support.files import put
from support.runs import assert_same_run, contents, read_json, summary
from toys.running import EVENSTEP, HERE, TOY, Process, tell_own_gpus

SWEEP = ("train", "--multirun", *TOY)
TWELVE = (
    *SWEEP,
    "seed=0,1,2,3",
    "optimizer.lr=0.01,0.03,0.1",
    "model.noisy=true",
    "launch.slots=2",
)
TWELVE += ("task.pause=0.03", "schedule.checkpoint_every=2batches")


def jobs(folder):
    return {read_json(path)["name"]: path.parent for path in Path(folder).glob("*/run.json")}


def statuses(folder):
    return [read_json(path)["status"] for path in Path(folder).glob("*/summary.json")]


@pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
@pytest.mark.slow
def test_a_sweep_that_is_stopped_then_killed_then_run_again_gives_the_unbroken_scores(cli):
    cli(*TWELVE, "hydra.sweep.dir=whole")
    for number, finished, status in ((signal.SIGINT, 2, 75), (signal.SIGKILL, 6, -signal.SIGKILL)):
        process = Process(*EVENSTEP, *TWELVE, "hydra.sweep.dir=broken")
        process.wait_until(
            lambda n=finished: (
                statuses("broken").count("finished") >= n and "running" in statuses("broken")
            )
        )
        process.popen.send_signal(number)
        process.finish(status)
        assert "running" not in statuses("broken") and len(jobs("broken")) < 12
    done = {
        job: contents(job)
        for job in jobs("broken").values()
        if summary(job)["status"] == "finished"
    }

    printed = cli(*TWELVE, "hydra.sweep.dir=broken").out
    assert all(contents(job) == before for job, before in done.items())
    assert len(jobs("broken")) == 12 and "over seeds and folds" in printed
    for name, job in jobs("broken").items():
        assert_same_run(job, jobs("whole")[name])


@pytest.mark.slow
def test_each_job_of_two_ranks_runs_once_and_an_edit_of_conf_reaches_no_queued_job():
    shutil.copytree(HERE / "conf", "conf")
    command = ("train", "-m", "--config-dir=conf", "experiment=toy", "seed=0,1", "launch.nproc=2")
    process = Process(*EVENSTEP, *command, "hydra.sweep.dir=sweep")
    process.wait_until(lambda: "started" in process.output)
    put("conf/model/net.yaml", "_target_: toys.learning.Net\nnoisy: true\n")
    assert process.finish().count("Finished at step 12") == 2
    for job in jobs("sweep").values():
        assert [each["world_size"] for each in read_json(job / "run.json")["sittings"]] == [2]
        assert yaml.safe_load((job / "config.yaml").read_text())["model"]["noisy"] is False


@pytest.mark.slow
def test_a_failed_job_is_shown_at_once_and_the_rest_go_on(cli):
    printed = cli(*SWEEP, "dataset.train.size=0,20,30", "hydra.sweep.dir=sweep", status=1).out
    assert printed.index("failed    dataset.train.size=0: dataset.train is empty") < printed.index(
        "size=20"
    )
    with Path("sweep/report.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["failed", "finished", "finished"]


def test_every_job_is_checked_before_the_first_starts(refused):
    message = refused(*SWEEP, "schedule.length=2batches,3", "hydra.sweep.dir=sweep")
    assert "in the job schedule.length=3" in message and not jobs("sweep")


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
@pytest.mark.slow
def test_a_new_value_runs_only_the_new_job_and_no_descriptor_leaks(cli):
    cli(*SWEEP, "seed=1", "hydra.sweep.dir=sweep")
    (first,) = jobs("sweep").values()
    before, descriptors = contents(first), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    cli(*SWEEP, "seed=0,1,2", "hydra.sweep.dir=sweep")
    assert len(jobs("sweep")) == 3 and contents(first) == before
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


def test_eight_gpus_hold_four_jobs_of_two_ranks_each_on_its_own(monkeypatch):
    """The count of GPUs is pretended, and the jobs only say which they were given."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c,d,e,f,g,h")
    monkeypatch.setattr(module, "_job_process", tell_own_gpus)
    (job,) = compose_dry(read_request(["launch.nproc=2"]))
    with module.Slots([job] * 5) as slots:
        for _ in range(4):
            slots.start(job)
        assert not slots.has_room_for(job)
        _, first = slots.wait()
        slots.start(job)
        while slots.busy:
            slots.wait()
    assert sorted(each.error for each in slots.outcomes) == sorted(
        ["a,b", "c,d", "e,f", "g,h", first.error]
    )


@pytest.mark.slow
def test_a_search_survives_diverged_trials_and_resumes(cli):
    pytest.importorskip("optuna")
    space = ("+dataset.train.at=3,999", "optimizer.lr=tag(log,interval(0.001,0.3))")
    search = (*SWEEP, "search=optuna", *space, "hydra.sweep.dir=sweep")
    cli(*search, "search.trials=3")
    earlier = jobs("sweep")
    printed = cli(*search, "search.trials=8").out
    assert len(jobs("sweep")) == 8 and earlier.keys() < jobs("sweep").keys()
    assert set(statuses("sweep")) == {"finished", "failed"}
    bests = [
        summary(job)["best"]["val/accuracy"] for name, job in jobs("sweep").items() if "999" in name
    ]
    assert f"Best trial: {max(bests):.4f}" in printed


@pytest.mark.slow
def test_the_objective_comes_back_from_two_ranks(cli):
    pytest.importorskip("optuna")
    printed = cli(
        *SWEEP, "search=optuna", "search.trials=1", "launch.nproc=2", "hydra.sweep.dir=sweep"
    ).out
    (job,) = jobs("sweep").values()
    assert f"Best trial: {summary(job)['best']['val/accuracy']:.4f}" in printed


@pytest.mark.slow
def test_submitit_runs_the_same_jobs(cli):
    pytest.importorskip("submitit")
    cli(*SWEEP, "seed=0,1", "hydra.sweep.dir=here")
    Process(
        *EVENSTEP, *SWEEP, "seed=0,1", "hydra/launcher=submitit_local", "hydra.sweep.dir=there"
    ).finish()
    assert len(jobs("there")) == 2 and Path("there/.submitit").is_dir()
    for name, job in jobs("there").items():
        assert_same_run(job, jobs("here")[name])


def test_a_large_grid_checks_each_choice_and_the_ends_of_each_range(refused):
    request = read_request(["-m", "a=1,2,3", "b=range(100)", "sampler=glob(s*)", "c=x"])
    samples, count = jobs_to_check(request)
    assert (len(samples), count) == (3, 600)
    expected = "a=1 a=2 a=3 b=0 b=99 sampler=sequential sampler=shuffle c=x"
    assert {each for sample in samples for each in sample.overrides} == {*expected.split()}
    big = "train", "-m", *TOY, "seed=range(50)", "hydra.sweep.dir=sweep"
    assert "No job was started" in refused(*big, "precision=fp32,bf16,fp8")
    assert not list(Path().glob("sweep/*/run.json"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pruned_trial_is_done_and_a_resume_gives_it_the_bits_of_a_whole_run(cli, ranks):
    optuna = pytest.importorskip("optuna")
    base = *TOY, f"launch.nproc={ranks}", "schedule.validate_every=2batches", "best.metric=val/loss"
    search = "train", "-m", *base, "search=optuna", "hydra.sweep.dir=sweep", "search.trials=3"
    search += "search.pruner=successive_halving", "optimizer.lr=tag(log,interval(1e-5,0.1))"
    cli(*search)
    pruned = [job for job in jobs("sweep").values() if summary(job)["status"] == "pruned"]
    study = optuna.load_study(study_name=None, storage=study_storage(Path("sweep")))
    assert [each.state.name for each in study.trials].count("PRUNED") == len(pruned) > 0
    before = summary(pruned[0])
    cli(*search)
    assert summary(pruned[0]) == before
    cli("resume", pruned[0])
    rate = RunFolder(Path(pruned[0])).read_config()["optimizer"]["lr"]
    cli("train", *base, f"optimizer.lr={rate}", "hydra.run.dir=whole")
    assert before["step"] < summary("whole")["step"]
    assert_same_run(pruned[0], "whole")


@pytest.mark.parametrize("has_saved", [True, False])
@pytest.mark.slow
def test_a_kill_while_a_trial_is_pruned_does_not_change_its_fate(cli, has_saved):
    optuna = pytest.importorskip("optuna")
    search = ("train", "-m", *TOY, "search=optuna", "search.trials=4", "hydra.sweep.dir=sweep")
    search += "search.pruner=successive_halving", "optimizer.lr=tag(log,interval(1e-5,0.1))"
    cli(*search, "schedule.validate_every=2batches", "best.metric=val/loss")
    journal = Path("sweep/study.log").read_text().splitlines(keepends=True)
    verdict = next(n for n, line in enumerate(journal) if "pruned_at" in line)
    Path("sweep/study.log").write_text("".join(journal[: verdict + 1]))
    trial = optuna.load_study(study_name="evenstep", storage=study_storage(Path("sweep"))).trials[
        -1
    ]
    job = Path(jobs("sweep")[f"optimizer.lr={trial.params['optimizer.lr']:.4g}"])
    before = summary(job)
    left = {"status": "running", "has_checkpoint": has_saved}
    (job / "summary.json").write_text(json.dumps(before | left))
    if not has_saved:
        shutil.rmtree(job / "checkpoints")
    cli(*search, "schedule.validate_every=2batches", "best.metric=val/loss")
    assert (summary(job)["status"], summary(job)["step"]) == ("pruned", before["step"])


def test_submitit_on_several_nodes_is_refused(refused):
    pytest.importorskip("submitit")
    keys = ("hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
    assert "2 times over" in refused(*SWEEP, "seed=0,1", *keys)
