import json

import pytest
import yaml

from support.files import put

OLD = """\
name: my-search
entrypoint: model_def:Trial
records_per_epoch: 6000
scheduling_unit: 50
perform_initial_validation: true
checkpoint_policy: all
max_restarts: 2
min_validation_period: {epochs: 2}
min_checkpoint_period: {batches: 0}
hyperparameters:
  global_batch_size: {type: const, val: 32}
  learning_rate: 1e-3
  dropout: 0.2
searcher: {name: single, metric: validation_error, max_length: {epochs: 4}, divisor: 4}
resources: {slots_per_trial: 2, shm_size: 1000}
optimizations: {aggregation_frequency: 2}
reproducibility: {experiment_seed: 7}
"""


@pytest.fixture
def imported(cli):
    def run(text):
        printed = cli("import", put("theirs.yaml", text))
        put("mine/experiment/theirs.yaml", printed.out)
        return yaml.safe_load(printed.out), printed.err

    return run


def planned(cli, *more):
    return cli("plan", "--config-dir=mine", "experiment=theirs", *more).out


def test_an_old_config_keeps_its_meaning(cli, imported):
    config, remarks = imported(OLD)
    plan = json.loads(planned(cli, "--json"))
    assert (plan["records_per_epoch"], plan["batch_size"], plan["total_steps"]) == (6000, 64, 375)
    assert plan["micro_batches"] == [[16, 16], [16, 16]]
    assert plan["validate"]["first_steps"] == plan["checkpoint"]["first_steps"] == [188, 375]
    assert plan["log"]["first_steps"][0] == 25
    assert (config["optimizer"], config["seed"]) == ({"lr": 0.001}, 7)
    assert config["best"] == {"metric": "val/accuracy", "mode": "max"}
    assert config["schedule"]["validate_first"] and config["launch"]["max_restarts"] == 2
    left = [line.split()[-1] for line in remarks.splitlines() if line.startswith("Not carried")]
    assert left == [
        "name",
        "entrypoint",
        "hyperparameters.dropout",
        "searcher.divisor",
        "resources.shm_size",
    ]


@pytest.mark.parametrize(
    ("searcher", "steps", "epoch"),
    [
        ("max_length: 70", 70, None),
        ("max_length: {records: 1001}", 101, None),
        ("max_length: {epochs: 2}", 900, 4500),
        ("time_metric: batches, max_time: 937", 937, None),
    ],
)
def test_each_way_to_give_a_length(cli, imported, searcher, steps, epoch):
    imported(f"hyperparameters: {{global_batch_size: 10}}\nsearcher: {{{searcher}}}")
    plan = json.loads(planned(cli, "--json"))
    assert (plan["total_steps"], plan["records_per_epoch"]) == (steps, epoch)


RANGES = """\
hyperparameters:
  learning_rate: {type: log, base: 10, minval: -5, maxval: -3, count: 3}
  global_batch_size: {type: int, minval: 16, maxval: 64, count: 2}
searcher: {name: grid, max_length: 5, max_trials: 9}
"""


@pytest.mark.slow
def test_ranges_become_a_grid_or_a_search(cli, imported):
    config, _ = imported(RANGES)
    assert config["hydra"]["sweeper"]["params"] == {
        "batch_size": "16,64",
        "optimizer.lr": "1e-05,0.0001,0.001",
    }
    assert planned(cli, "--multirun").count("Plan\n") == 6
    config, _ = imported(RANGES.replace("grid", "random"))
    space = {"batch_size": "interval(16, 64)", "optimizer.lr": "tag(log, interval(1e-05, 0.001))"}
    assert config["search"] == {"trials": 9, "seed": 0, "space": space}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("searcher: {max_length: {epochs: 1, batches: 2}}", "searcher.max_length"),
        ("searcher: {max_length: {epochs: -1}}", "searcher.max_length.epochs"),
        ("hyperparameters: {global_batch_size: big}", "global_batch_size"),
        ("searcher: [", "not valid YAML"),
        ("just: something", "not a Determined experiment config"),
    ],
)
def test_a_broken_config_is_refused_by_its_key(refused, text, said):
    assert said in refused("import", put("theirs.yaml", text))
