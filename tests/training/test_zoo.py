"""Real third-party optimizers and models: each equals a plain loop, and resumes to the bit."""

import functools
import warnings

import pytest
import torch
from hydra.utils import instantiate
from torch import nn
from torch.nn import functional

from evenstep.rng import seed_globals
from support.runs import assert_same_run, column, weights
from toys.own import Blobs, Stoppable, batches, mlp, node, own, whole


class Pictures(Blobs):
    def __getitem__(self, record):
        draws = torch.Generator().manual_seed(record)
        return torch.randn(3, 32, 32, generator=draws), self.targets[record]


class Tokens(Blobs):
    def __getitem__(self, record):
        return (self.x[record] * 3).long().abs() + 1, self.targets[record]


class AnyOutput(Stoppable):
    def logits(self, model, inputs):
        outputs = model(inputs)
        return getattr(outputs, "logits", outputs)


def bert():
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, num_labels=3, **sizes)
    return transformers.BertForSequenceClassification(config).eval()  # as from_pretrained does


def bert_with_lora():
    import peft

    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1, target_modules=["query"])
    return peft.get_peft_model(bert(), config)


def merging_lora():
    import loralib

    return nn.Sequential(loralib.Linear(4, 8, r=2), nn.Tanh(), nn.Linear(8, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(32, 6), nn.Linear(6, 3)
        self.lstm = nn.LSTM(6, 6, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.table(tokens))[0][:, -1])


def spectral():
    new = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3))
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Tanh(), new)


def weight_normed():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 8)), nn.Tanh(), nn.Linear(8, 3))


SGD = node("torch.optim.SGD", lr=0.01, momentum=0.9)
OPTIMIZERS = [
    node("torch.optim.AdamW", lr=0.01, amsgrad=True),
    node("torch.optim.NAdam", lr=0.01),
    node("torch.optim.ASGD", lr=0.1),
    node("torch.optim.Adafactor", lr=0.01),
    node("timm.optim.Lamb", lr=0.01),
    node("timm.optim.Adan", lr=0.01),
    node("timm.optim.MADGRAD", lr=0.01),
    node("prodigyopt.Prodigy", lr=1.0, d0=1e-3),
    node("schedulefree.AdamWScheduleFree", lr=0.05),
    node("schedulefree.SGDScheduleFree", lr=0.3),
]
timm = functools.partial(node, "timm.create_model", num_classes=3)
MODELS = {
    "timm resnet": ("timm", timm(model_name="test_resnet", drop_path_rate=0.2), Pictures),
    "timm vit": ("timm", timm(model_name="test_vit", img_size=32, drop_rate=0.1), Pictures),
    "torchvision": (
        "torch",
        node("torchvision.models.shufflenet_v2_x0_5", num_classes=3),
        Pictures,
    ),
    "transformers": ("transformers", node(bert), Tokens),
    "peft": ("peft", node(bert_with_lora), Tokens),
    "loralib": ("loralib", node(merging_lora), Blobs),
    "lstm": ("torch", node(Recurrent), Tokens),
    "spectral norm": ("torch", node(spectral), Blobs),
    "weight norm": ("torch", node(weight_normed), Blobs),
}
ZOO = {
    **{o["_target_"]: (o["_target_"].split(".")[0], node(mlp), Blobs, o) for o in OPTIMIZERS},
    **{name: (*entry, SGD) for name, entry in MODELS.items()},
}


def plain_loop(model_node, data, optimizer_node):
    """Returns the weights and the validation loss. Only the seeds come from evenstep."""
    seed_globals(0, "model", 0)
    model, task = instantiate(model_node), AnyOutput()
    optimizer = instantiate(optimizer_node, _partial_=True)(
        [p for p in model.parameters() if p.requires_grad]
    )
    model.train()
    if has_modes := hasattr(optimizer, "eval"):
        optimizer.train()
    for step, (inputs, labels) in enumerate(batches(data(32))):
        seed_globals(0, "forward", 8 * step)
        optimizer.zero_grad()
        functional.cross_entropy(task.logits(model, inputs), labels).backward()
        optimizer.step()
    if has_modes:
        optimizer.eval()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    model.eval()
    inputs, labels = whole(data(11))
    return state, functional.cross_entropy(task.logits(model, inputs), labels).item()


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_it_equals_a_plain_loop_and_resumes_to_the_same_bits(cli, interrupted, name):
    package, model, data, optimizer = ZOO[name]
    pytest.importorskip(package)
    overrides = (*own(model, AnyOutput, data, optimizer), "ema_decay=0.5")
    cli("train", *overrides, "hydra.run.dir=whole")
    expected, val_loss = plain_loop(model, data, optimizer)
    torch.testing.assert_close(dict(weights("whole")), expected, rtol=0, atol=0)
    assert column("whole", "val/loss")[-1] == pytest.approx(val_loss, rel=1e-5)

    interrupted(3, "train", *overrides, "hydra.run.dir=run")
    interrupted(3, "resume", "run")
    cli("resume", "run")
    assert_same_run("run", "whole")
    assert f"val/loss {val_loss:.4f}" in cli("eval", "run", "--checkpoint=last").out
