"""FLOPs: against the usual formula, and against torch's count of a real backward pass."""

import json

import pytest
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import evenstep
from evenstep.tracking.peaks import peak_of
from support.runs import column, read_json, summary

LM = ("model=huggingface", "model.name=gpt2", "model.pretrained=false", "task=causal_lm")
LM += ("dataset=python_prose", "batch_size=2", "launch=cpu", "loader.workers=0")


def planned(cli, *overrides):
    return json.loads(cli("plan", *overrides, "--json").out)


@pytest.mark.parametrize("vocabulary", [257, 70_000])  # the second's loss goes in chunks
def test_a_gpt_has_the_usual_formula_with_attention(cli, vocabulary):
    pytest.importorskip("transformers")
    width, layers, context = 32, 2, 256
    sizes = f"+model.config={{n_embd:32,n_layer:2,n_head:2,vocab_size:{vocabulary},attn_pdrop:0}}"
    plan = planned(cli, *LM, sizes, f"dataset.context={context}", "accept=[sums]")
    for_a_token = 6 * (12 * layers * width**2 + vocabulary * width) + 12 * layers * width * context
    assert plan["flops_per_step"] == pytest.approx(for_a_token * 2 * context, rel=0.01)
    assert plan["total_flops"] == plan["flops_per_step"] * plan["total_steps"]


class Recurrent(nn.Module):
    def __init__(self, **_sizes):
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 16, batch_first=True), nn.Linear(16, 10, bias=False)

    def forward(self, images):
        return self.lstm(images[:, 0])[0][:, -1]


class InChunks:
    def loss(self, model, batch):
        options = nn.LinearCrossEntropyOptions()
        loss = functional.linear_cross_entropy(
            model(batch[0]), model.head.weight, batch[1], reduction="sum", options=options
        )
        return loss, len(batch[1])


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="torch is too old")
def test_an_lstm_and_torchs_chunked_loss_are_counted(cli):
    here = __name__.removeprefix("tests.")
    plan = planned(
        cli,
        f"model._target_={here}.Recurrent",
        f"task._target_={here}.InChunks",
        "~task.label_smoothing",
    )
    assert plan["flops_per_record"] == 6 * (28 * 4 * 16 * (28 + 16) + 16 * 10)


@pytest.mark.parametrize("lora", [False, True])
def test_the_estimate_is_what_torch_counts_in_a_real_step(cli, lora):
    overrides = ("batch_size=4", "launch=cpu")
    if lora:
        pytest.importorskip("peft")
        sizes = "+model.config={n_embd:32,n_layer:3,n_head:2,vocab_size:257}"
        overrides = (*LM, sizes, "model.lora={r:4,fan_in_fan_out:true}")
    built = evenstep.build(*overrides)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        built.task.loss(built.model, built.batch(1))[0].backward()
    assert planned(cli, *overrides)["flops_per_step"] == pytest.approx(
        counter.get_total_flops(), rel=0.01
    )


def test_rows_and_reports_have_flops_and_counting_changes_no_bit(cli, monkeypatch):
    run = (
        "train",
        "launch=cpu",
        "model.dropout=0.5",
        "schedule.length=3batches",
        "dataset.val_fraction=0.01",
    )
    assert "FLOPs a step" in cli(*run, "hydra.run.dir=run").out
    plan = read_json("run/plan.json")
    assert column("run", "flops")[-1] == plan["total_flops"] and not column("run", "perf/mfu")
    assert str(plan["parameters"]) in cli("report", "run").out
    monkeypatch.setattr("evenstep.checks.before_training.flops_per_record", lambda *_: None)
    cli(*run, "hydra.run.dir=uncounted")
    assert not column("uncounted", "flops")
    assert summary("run")["weights_hash"] == summary("uncounted")["weights_hash"]


def test_a_step_that_may_pass_any_number_of_times_claims_no_flops(cli):
    assert planned(cli, "train_step=sam")["flops_per_step"] is None


def test_mfu_is_the_share_of_a_known_gpus_peak(cli, monkeypatch):
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S"]
    assert [peak_of(name) / 1e12 for name in names] == [989, 756, 312, 362]
    assert not any(map(peak_of, ["NVIDIA A10G", "NVIDIA L40", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"]))
    monkeypatch.setattr("evenstep.config.experiment.peak_flops", lambda _: 1e11)
    cli(
        "train",
        "launch=cpu",
        "schedule.length=2batches",
        "dataset.val_fraction=0",
        "hydra.run.dir=run",
    )
    rate = column("run", "perf/records_per_s")[-1] * read_json("run/plan.json")["flops_per_record"]
    assert column("run", "perf/mfu")[-1] == pytest.approx(rate / 1e11, rel=0.01)
