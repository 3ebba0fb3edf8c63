"""What people do in any Hydra app works here, or is refused by name."""

import json
import logging
import os
from pathlib import Path

import pytest
import torch
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.utils import get_original_cwd, instantiate
from omegaconf import DictConfig
from torch import nn

from support.files import put
from support.runs import column, read_json, summary, weights
from toys.own import Stoppable, mlp, node, own
from toys.running import EVENSTEP, TOY, Process

RUN = "hydra.run.dir=run"


def saved(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def anything(**options):
    return mlp()


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("drop_path=0.1", 0.1),
        ("drop_path=0", 0),
        ("dry_run=false", False),
        ("square_root=true", True),
        ("dir=2024", "2024"),
        ("data_path=é,x=1", "é,x=1"),
    ],
)
def test_a_key_that_ends_like_a_path_keeps_its_type(cli, override, value):
    cli("train", *own(anything), f"+model.{override}", RUN)
    found = saved()["model"][override.partition("=")[0]]
    assert (found, type(found)) == (value, type(value))


def test_such_a_key_can_be_swept_and_a_key_can_be_deleted(cli):
    assert cli("plan", "-m", *own(anything), "+model.drop_path=0,0.1").out.count("Plan\n") == 2
    assert "Plan" in cli("plan", "~model.dropout").out


def nested():
    model = nn.Sequential()
    model.layer4 = mlp()
    return model


def test_lr_scale_takes_a_dotted_module_name(cli, refused):
    cli("train", *own(nested), "optimizer.lr=0", "hydra.run.dir=initial")
    cli("train", *own(nested), "+param_groups.lr_scale.layer4.0=0", RUN)
    same = [name for name, value in weights("run").items() if value.equal(weights("initial")[name])]
    assert same == ["layer4.0.weight", "layer4.0.bias"]

    both = ("+param_groups.lr_scale.layer4=2", "+param_groups.lr_scale.layer4.0=0")
    advice = (
        refused("plan", *own(nested), *both).split("'")[-2].replace(":A", ":2").replace(":B", ":0")
    )
    assert "layer4 x2, layer4.0 frozen" in cli("plan", *own(nested), advice).out


@pytest.mark.parametrize("body", ["batch_size: 32\n", "defaults:\n  - override /lr: step\n"])
def test_a_document_marker_above_the_package_line_is_explained(cli, refused, body):
    put("mine/experiment/marked.yaml", f"---\n# @package _global_\n{body}")
    assert "move it below" in refused("plan", "--config-dir=mine", "experiment=marked")
    put("mine/experiment/marked.yaml", f"# @package _global_\n---\n{body}")
    assert "Plan" in cli("plan", "--config-dir=mine", "experiment=marked").out


def test_a_quoted_number_is_shown_with_its_quotes(refused):
    assert 'seed="7", which is text' in refused("plan", "seed='7'")


def builds_its_own(layer):
    assert layer["out_features"] == layer.out_features == 3
    return instantiate(layer, in_features=4)


def wants_omegaconf(options):
    assert isinstance(options, DictConfig) and isinstance(options.inner, nn.Tanh)
    return mlp()


def wants_plain(options):
    assert type(options) is dict and type(options["sizes"]) is list
    return mlp()


class Zoo:
    class Small:
        make = staticmethod(mlp)


@pytest.mark.parametrize(
    "model",
    [
        node(builds_its_own, _recursive_=False, layer=node("torch.nn.Linear", out_features=3)),
        node(wants_omegaconf, _convert_="none", options={"inner": node("torch.nn.Tanh")}),
        node(wants_plain, _convert_="all", options={"sizes": [1]}),
        node(f"{__name__}.Zoo.Small.make"),
    ],
)
def test_hydras_instantiation_keys_hold(cli, model):
    assert "Plan" in cli("plan", *own(model)).out


class Talkative(Stoppable):
    def __init__(self):
        print("printed while building")

    def loss(self, model, batch):
        if self.calls == 0 and torch.is_grad_enabled():
            hydra = HydraConfig.get()
            found = [hydra.runtime.output_dir, get_original_cwd(), hydra.runtime.choices["lr"]]
            put(Path(found[0], "found.json"), json.dumps([*found, os.environ.get("MINE")]))
            print("printed in a step")
            logging.getLogger("mine").info("logged in a step")
        return super().loss(model, batch)


def assert_it_ran_as_a_hydra_app(run, console):
    assert read_json(run / "found.json") == [
        str(run.absolute()),
        str(Path.cwd()),
        "constant",
        "set",
    ]
    log = (run / "train.log").read_text()
    for text in ("printed while building", "printed in a step", "logged in a step"):
        assert text in console and text in log
    assert log.count("Finished at step") == 1


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_hydras_runtime_and_the_users_output_reach_a_run(nproc):
    more = ("+hydra.job.env_set.MINE=set", f"launch.nproc={nproc}", RUN)
    assert_it_ran_as_a_hydra_app(
        Path("run"), Process(*EVENSTEP, "train", *own(task=Talkative), *more).finish()
    )


@pytest.mark.slow
def test_and_the_jobs_of_a_sweep_that_run_side_by_side():
    more = ("+hydra.job.env_set.MINE=set", "seed=0,1", "launch.slots=2", "hydra.sweep.dir=sweep")
    console = Process(*EVENSTEP, "train", "-m", *own(task=Talkative), *more).finish()
    assert "[seed=1] printed in a step" in console and "Plan" not in console
    for run in Path("sweep").glob("seed*"):
        assert_it_ran_as_a_hydra_app(run, console)


def test_env_set_is_in_place_before_the_devices_are_counted(cli, monkeypatch):
    seen = []
    monkeypatch.setattr(
        torch.cuda, "device_count", lambda: seen.append(os.environ.get("MINE")) or 0
    )
    cli("train", *own(), "launch.device=auto", "+hydra.job.env_set.MINE=set", RUN)
    assert set(seen) == {"set"}


class Diary(Callback):
    """Notes each call, and whether the job had been trained by then."""

    def __init__(self, path):
        self.path = path

    def note(self, *what):
        with Path(self.path).open("a") as file:
            print(*what, file=file)

    def on_run_start(self, config, **_):
        self.note("run_start")

    def on_run_end(self, config, **_):
        self.note("run_end")

    def on_multirun_start(self, config, **_):
        self.note("multirun_start")

    def on_multirun_end(self, config, **_):
        self.note("multirun_end")

    def on_job_start(self, config, **_):
        self.note(
            "job_start", config.seed, Path(config.hydra.runtime.output_dir, "summary.json").exists()
        )

    def on_job_end(self, config, job_return, **_):
        self.note(
            "job_end", job_return.status.name, summary(config.hydra.runtime.output_dir)["step"]
        )


@pytest.mark.slow
def test_hydras_callbacks_run_once_around_the_real_run(cli):
    hydra = {"hydra": {"callbacks": {"diary": node(Diary, path="diary-${batch_size}")}}}
    put("own/experiment/noted.yaml", f"# @package _global_\n{json.dumps(hydra)}")
    overrides = (*own(), "experiment=noted")
    cli("plan", *overrides)
    cli("train", *overrides, RUN)
    cli("train", "-m", *overrides, "seed=1,2", "hydra.sweep.dir=sweep")
    end = "job_end COMPLETED 8"
    assert Path("diary-8").read_text().splitlines() == [
        *("run_start", "job_start 0 False", end, "run_end"),
        *("multirun_start", "job_start 1 False", end, "job_start 2 False", end, "multirun_end"),
    ]


def test_config_path_and_config_dir_work_together_with_the_shipped_groups(cli):
    put("first/main.yaml", "defaults: [config, _self_]\nbatch_size: 7\n")
    put("second/lr/mine.yaml", "_target_: evenstep.clock.Constant\nwarmup: 3batches\n")
    flags = ("--config-path=first", "--config-name=main", "--config-dir=second")
    plan = json.loads(cli("plan", *flags, "lr=mine", "--json").out)
    assert (plan["batch_size"], plan["warmup_steps"]) == (7, 3)


def test_a_resolver_of_the_users_own_can_be_named_in_the_config(cli):
    scaled = ("+resolvers.mul=operator.mul", "optimizer.lr='${mul:${batch_size},0.01}'")
    cli("train", *own(), *scaled, RUN)
    cli("resume", "run", "schedule.length=3epochs")
    assert set(column("run", "lr")) == {0.08}


def test_a_url_is_refused_as_a_runs_folder(refused):
    put("mine/experiment/far.yaml", "# @package _global_\nhydra: {run: {dir: 's3://bucket/run'}}\n")
    assert "is a URL" in refused("train", "hydra.run.dir=s3://bucket/run")
    assert "is a URL" in refused("train", "-m", "seed=0,1", "hydra.sweep.dir=gs://bucket/sweep")
    assert "is a URL" in refused("train", "--config-dir=mine", "experiment=far")
    assert [path.name for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("batch_size=1000000000", "batch_size=1000000000, but the limit"),
        ("loader.prefetch=1000000000", "loader.prefetch=1000000000, but the limit"),
        ("loader.workers=1000000000", "loader.workers=1000000000, but the limit"),
        ("launch.nproc=100000 batch_size=100000", "launch.nproc=100000, but the limit"),
        ("dataset.folds=37 dataset.val=null", "dataset.folds=37 is more than the 36 records"),
        ("lr.warmup=500%", "lr.warmup=500% is more than the whole run"),
        ("launch.stall_limit=5batches", "launch.stall_limit=5batches is not wall time"),
        ("-m seed=range(1000) batch_size=range(1,1001)", "seed, batch_size has 1,000,000 jobs"),
        ("logger=wandb logger.wandb.project=a/b", "logger.wandb.project=a/b"),
        (f"logger=wandb logger.wandb.tags=[{'x' * 65}]", "1 to 64 characters"),
    ],
)
def test_what_is_past_a_limit_is_refused_by_name(refused, overrides, said):
    assert said in refused("train", *TOY, *overrides.split())


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(11))


@pytest.mark.parametrize(
    "text",
    ["searcher: " + "[" * 5000 + "]" * 5000, f"{ALIASES}searcher: *a11", "searcher: &a [*a]"],
    ids=len,
)
def test_import_refuses_yaml_that_is_too_deep_or_too_large(refused, text):
    assert "past the limit" in refused("import", put("theirs.yaml", text))


def test_import_writes_determineds_defaults_and_says_when_it_drops_a_search(cli):
    text = "searcher: {name: adaptive_asha, max_length: 5}\nhyperparameters: {drop: {type: double}}"
    printed = cli("import", put("theirs.yaml", text))
    assert yaml.safe_load(printed.out)["launch"] == {"nproc": 1, "max_restarts": 5}
    assert "the adaptive_asha search is dropped" in printed.err
