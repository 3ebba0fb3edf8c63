"""Every two features work together on 2 ranks, under NCCL's rules."""

import importlib
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

from support.runs import ROOT, read_json
from toys.own import node, own
from toys.ranks import own_on_ranks


@pytest.fixture
def pairs(monkeypatch):
    shutil.copy(ROOT / "scripts/feature_pairs.py", ".")  # where the ranks find it
    monkeypatch.syspath_prepend(Path.cwd())
    return importlib.import_module("feature_pairs")


def test_the_list_holds_every_pair_and_synced_batchnorm_meets_every_value(pairs):
    rows = pairs.rows()
    values = [[(name, value) for value in own] for name, own in pairs.FEATURES.items()]
    for first, second in itertools.combinations(values, 2):
        for pair in itertools.product(first, second):
            assert any({*pair} <= row.items() and not pairs.is_refused(row) for row in rows)
    synced = [row for row in rows if row["sync_batchnorm"] and not pairs.is_refused(row)]
    met = {each for row in synced for each in row.items()}
    assert set(itertools.chain(*values)) - met == {("parallel", "exact")}
    assert len(rows) < 25


@pytest.mark.slow
def test_each_pair_gives_the_one_rank_result_or_is_refused_before_training(cli, pairs):
    rows, runs = {f"run{n}": row for n, row in enumerate(pairs.rows())}, {}
    for name, row in rows.items():
        runs[name] = (*pairs.overrides(row, name, 2), "launch=cpu")
        runs |= {f"{name}+": runs[name]} if row["resume"] else {}
    own_on_ranks(2, runs)
    for name, row in rows.items():
        if pairs.is_refused(row):
            assert "sync_batchnorm=true" in Path(f"{name}.error").read_text()
            assert not Path(name, "metrics.jsonl").exists()
            continue
        assert not (error := Path(f"{name}.error")).exists(), (row, error.read_text())
        assert len(read_json(f"{name}/run.json")["sittings"]) == 1 + row["resume"]
        alone = pairs.overrides(row, f"one_{name}", 2, is_reference=True)
        cli("train", *alone, "launch=cpu", f"hydra.run.dir=one_{name}")
        pairs.compare(row, Path(name), Path(f"one_{name}"))


class BreaksARule:
    def __init__(self, rule):
        self.rule = rule

    def after_step(self, context):
        if self.rule == "contiguous":
            dist.broadcast(torch.ones(2, 3).T, 0)
        else:  # as many bytes, so gloo alone lets it pass
            dist.all_reduce(torch.ones((2, 3) if context.rank else (3, 2)))


@pytest.mark.slow
def test_those_rules_can_fail():
    def breaking(rule):
        return {rule: own(top={"callbacks": {"mine": node(BreaksARule, rule=rule)}})}

    assert "must be contiguous" in own_on_ranks(2, breaking("contiguous"), status=1)
    with pytest.raises(AssertionError, match="where another calls"):
        own_on_ranks(2, breaking("shapes"))
