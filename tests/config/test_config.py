"""Mistakes are refused before training, and what is right is accepted however it is written."""

import json
from pathlib import Path

import pytest
import yaml

from evenstep.config.request import parse, quoted
from support.files import class_folders, put
from support.runs import ROOT, column, read_json, rows, summary
from toys.running import TOY


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("schedule.length=0epochs", "schedule.length=0epochs"),
        ("schedule.length=3", "3epochs, 3batches or 3records"),
        ("schedule.validate_every=-1batches", "schedule.validate_every=-1batches"),
        ("schedule.log_every=often", "schedule.log_every=often is not a duration"),
        ("lr.warmup=1", "lr.warmup=1 has no unit"),
        ("schedule=by_batches schedule.length=10epochs", "use schedule=by_records"),
        ("schedule=by_records schedule.records_per_epoch=0", "schedule.records_per_epoch=0"),
        ("schedule.records_per_epoch=5", "Add schedule=by_records"),
        ("schedule.length=10,000records", "10_000"),
        ("dataset.train.size=0", "dataset.train is empty"),
        ("dataset.train.size=5 schedule.last_batch=drop", "schedule.last_batch=drop"),
        ("batch_size=2 launch.nproc=3", "batch_size=2"),
        ("batch_size=many", "batch_size=many, but it must be a whole number"),
        ("schedule.last_batch=pad", "one of carry, short, drop"),
        ("optimizer.lr=fast", "optimizer.lr=fast, but it must be a number"),
        ("optimizer.momentum=-1", "optimizer could not be built"),
        ("optimizer.momentun=0", "Did you mean optimizer.momentum?"),
        ("optimiser.lr=1", "Did you mean optimizer"),
        ("samplr=pk", "Did you mean sampler?"),
        ("sampler=shufle", "Did you mean shuffle?"),
        ("+bach_size=3", "Did you mean batch_size"),
        ("+model.noisey=true", "Did you mean model.noisy?"),
        ("model.noisy=maybe", "true or false"),
        ("model._target_=toys.learning.Nett", "Did you mean Net?"),
        ("model._target_=nowhere.Net", "no module nowhere"),
        ("+model.num_classes=${data:num_clases}", "Did you mean num_classes"),
        ("seed=${nothing}", "seed: Interpolation key 'nothing' not found"),
        ("seed", "KEY=VALUE"),
        ("task.seen=é", "quote it"),
        ("sampler=weighted sampler.weights=[9,1,1,1]", "sampler.class_weights"),
        ("sampler=pk sampler.k=3", "sampler.k=3"),
        ("sampler=pk sampler.k=4 micro_batch_size=6", "micro_batch_size=6"),
        ("sampler=pk sampler.k=4 schedule.last_batch=short", "schedule.last_batch=short"),
        ("sampler=partial schedule=by_batches", "sampler.size"),
        ("dataset=flow", "schedule=by_batches"),
        ("dataset=flow schedule=by_batches sampler=balanced", "needs random access"),
        ("loader=memory", "Use loader=workers"),
        ("dataset=image_folder", "dataset.root"),
        ("launch.time_limit=3epochs", "launch.time_limit"),
    ],
)
def test_a_mistake_is_refused_by_name_and_leaves_no_folder(refused, overrides, said):
    assert said in refused("train", *TOY, *overrides.split(), "hydra.run.dir=run")
    assert not Path("run").exists() or "time_limit" in overrides or "nothing" in overrides


def test_a_number_with_an_exponent_is_a_number_in_yaml_and_on_the_command_line(cli):
    put("mine/lr/flat.yaml", "_target_: evenstep.clock.Constant\n")
    put("mine/optimizer/sgd.yaml", "_target_: torch.optim.SGD\nlr: 1e-5\n")
    common = ("train", "--config-dir", "mine", "lr=flat", "debug=smoke", "val_batch_size=1e3")
    cli(*common, "hydra.run.dir=from_file")
    cli(*common, "optimizer.lr=2e-5", "hydra.run.dir=from_line")
    assert (column("from_file", "lr"), column("from_line", "lr")) == ([1e-5] * 4, [2e-5] * 4)
    assert yaml.safe_load(Path("from_file/config.yaml").read_text())["optimizer"]["lr"] == 1e-5


@pytest.mark.parametrize("quote", ["", "'"])
def test_paths_may_hold_spaces_equals_signs_commas_and_any_letter(cli, quote):
    data, run = "my data, v=2 (é猫)", "runs/lr=0.1, größe 猫"
    class_folders(data)
    paths = f"dataset.root={quote}{data}{quote}", f"hydra.run.dir={quote}{run}{quote}"
    cli("train", "dataset=image_folder", *paths, "augment.size=16", "debug=smoke")
    cli("resume", run, "schedule.length=5batches")
    cli("fork", run, "schedule.length=6batches", "hydra.run.dir=fork")
    assert (summary(run)["step"], summary("fork")["step"]) == (5, 6)


@pytest.mark.parametrize("text", ["it's", "back\\slash\\", "a\\'b", 'say "hi"'])
def test_quoting_survives_hydras_grammar(text):
    assert parse(f"key={quoted(text)}").value() == text


def test_a_run_folder_holds_what_the_contract_names(cli):
    cli("train", *TOY, "hydra.run.dir=run")
    plan = json.loads(cli("plan", *TOY, "--json").out)
    assert plan == read_json("run/plan.json") and not Path("runs").exists()
    assert [
        plan[key] for key in ("total_steps", "batch_size", "records_per_epoch", "world_size")
    ] == [12, 8, 36, 1]
    last = rows("run", perf=True)[-1]
    assert (last["step"], last["records"], last["epoch"]) == (12, 96, 96 / 36)
    perf = {"perf/seconds", "perf/records_per_s", "perf/data_wait"}
    assert last.keys() >= {"train/loss", "lr", "val/loss", "val/accuracy", "val/records", *perf}
    assert {"config.yaml", "summary.json", "report.html"} <= {
        path.name for path in Path("run").iterdir()
    }


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("schedule.length=2batches", "never reaches 20 of the 36 records"),
        ("dataset=two_parts sampler=mixture", "1.60 passes over big, 8.00 passes over small"),
        (
            "dataset=fashion_imbalanced sampler=balanced schedule.length=10000batches",
            "Ankle boot is seen about 889 times",
        ),
        ("sampler=torch_random", "A resume draws all its earlier indices again"),
        ("micro_batch_size=8 launch.nproc=2", "1 rank(s) get no micro-batch"),
        ("batch_size=10 launch.nproc=3", "4 or 3 per rank"),
    ],
)
def test_the_plan_says_what_would_surprise(cli, overrides, said):
    assert said in cli("plan", *TOY, *overrides.split()).out


def test_hydras_own_flags_print_and_train_nothing(cli):
    assert yaml.safe_load(cli("train", "seed=7", "--cfg", "job").out)["seed"] == 7
    assert not any(Path().iterdir())


def test_every_choice_opens_with_a_line_that_help_shows(cli):
    listed = cli("--help").out
    for path in ROOT.glob("conf/*/*.yaml"):
        line = next(each for each in path.read_text().splitlines() if "@package" not in each)
        assert path.parent.name == "local" or (line.startswith("# ") and line[2:] in listed), path
