"""Models. Any nn.Module will do; a file in `conf/model/` names it and gives its arguments."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from evenstep.errors import UserError, missing_extra, nearest
from evenstep.sources import hub_commit


def _convolution(inputs: int, outputs: int, halve: bool = False) -> list[nn.Module]:
    # Pooling first leaves the normalization a quarter of the work.
    pooling = [nn.MaxPool2d(2)] if halve else []
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class SmallCNN(nn.Module):
    """Five convolutions and a linear head, for images of any size from 4x4.

    Args:
        num_classes: The number of outputs.
        channels: The number of channels in an input image.
        width: The first convolution's output channels. Later ones have 2 and 4 times as many.
        dropout: The dropout probability before the head.
    """

    def __init__(
        self, num_classes: int, channels: int = 3, width: int = 16, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *_convolution(channels, width, halve=True),
            *_convolution(width, 2 * width),
            *_convolution(2 * width, 2 * width, halve=True),
            *_convolution(2 * width, 4 * width),
            *_convolution(4 * width, 4 * width),
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(3 * 3 * 4 * width, num_classes)
        # Convolutions and pooling are faster in this layout, on CPUs and GPUs alike.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = torch.empty_like(images, memory_format=torch.channels_last).copy_(images)
        return self.head(self.dropout(_pooled_to_3x3(self.features(images)).flatten(1)))


def _pooled_to_3x3(features: torch.Tensor) -> torch.Tensor:
    """AdaptiveAvgPool2d would do, but has no deterministic gradient on a GPU."""
    if min(sides := features.shape[2:]) < 3:
        return _pooled_to_3x3(nn.functional.pad(features, [1] * 4))
    strides = [side // 3 for side in sides]
    return nn.functional.avg_pool2d(features, [side - side // 3 * 2 for side in sides], strides)


def small_resnet18(num_classes: int, channels: int = 3) -> nn.Module:
    """ResNet-18 for small images: a 3x3 stem and no max pooling, to keep their resolution.

    Args:
        num_classes: The number of outputs.
        channels: The number of channels in an input image.
    """
    from torchvision.models import resnet18  # takes seconds, so only when it is needed

    model = resnet18(num_classes=num_classes)
    model.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    model.maxpool = nn.Identity()
    return model


def torchvision_model(
    name: str, num_classes: int, weights: str | None = None, **options: Any
) -> nn.Module:
    """Any torchvision classifier. Pretrained weights get a new head if the classes differ.

    Args:
        name: The model's name in torchvision, such as `resnet50`.
        num_classes: The number of outputs.
        weights: The pretrained weights to download, such as `DEFAULT`. None trains from scratch.
        **options: Passed on to `torchvision.models.get_model`.
    """
    from torchvision import models

    if name.lower() not in (known := models.list_models(models)):
        raise UserError(f"model.name={name} is no torchvision classifier.\n{nearest(name, known)}")
    has_side_heads = name.lower() in ("googlenet", "inception_v3")
    plain = {"aux_logits": False} if has_side_heads else {}  # a task expects one output
    model = models.get_model(name, num_classes=num_classes, **plain | options)
    if weights is not None:
        # Built by torchvision with the weights, since it then sets more, such as the image size.
        fresh, model = model, models.get_model(name, weights=weights, **options)
        if has_side_heads:
            model.aux_logits = False
            for side_head in {"aux1", "aux2", "AuxLogits"} & dict(model.named_children()).keys():
                setattr(model, side_head, None)
        head = _head_name(fresh, num_classes)
        if len(model.get_submodule(head).weight) != num_classes:
            model.set_submodule(head, fresh.get_submodule(head))
        model.pretrained_cfg = _pretrained_cfg(
            model, models.get_model_weights(name).verify(weights)
        )
    model.register_forward_pre_hook(_grey_as_colour)
    return model


def timm_model(
    name: str,
    num_classes: int,
    channels: int = 3,
    pretrained: bool = True,
    classes: list[str] | None = None,
    **options: Any,
) -> nn.Module:
    """Any timm model, with a head of `num_classes` outputs.

    Args:
        name: The model's name in timm, such as `resnet18.a1_in1k`.
        num_classes: The number of outputs.
        channels: The number of channels in an input image.
        pretrained: Whether to download pretrained weights from the Hugging Face Hub.
        classes: The data's. A trained head that has these labels is put in their order.
        **options: Passed on to `timm.create_model`.
    """
    try:
        import timm
    except ImportError as error:
        raise missing_extra("model=timm", "timm") from error
    if ":" not in name and not timm.is_model(name):
        raise UserError(f"model.name={name} is no timm model.\n{nearest(name, timm.list_models())}")
    if pretrained and name.startswith("hf-hub:"):
        name = f"hf-hub:{_at_its_commit(name.removeprefix('hf-hub:'))}"
    elif pretrained and ":" not in name and "pretrained_cfg_overlay" not in options:
        if repository := getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None):
            options["pretrained_cfg_overlay"] = {"hf_hub_id": _at_its_commit(repository)}
    model = timm.create_model(
        name, pretrained, num_classes=num_classes, in_chans=channels, **options
    )
    if pretrained:
        order_head(model, model.pretrained_cfg.get("label_names"), classes)
    return model


def order_head(model: nn.Module, labels: Sequence[str] | None, classes: list[str] | None) -> bool:
    """Reorders a trained head's outputs, if its `labels` are the data's `classes`, and says so."""
    theirs, ours = ([str(name).casefold() for name in each or ()] for each in (labels, classes))
    are_numbers = (all(re.fullmatch(r"(label_)?\d+", n) for n in names) for names in (theirs, ours))
    if not ours or len(theirs) != len(ours):
        return False
    if sorted(theirs) != sorted(ours) and any(are_numbers):  # which name only a position
        return False
    # A class may be short for its label, as `neg` is for `negative`.
    found = [[n for n, label in enumerate(theirs) if label.startswith(name)] for name in ours]
    found = [[theirs.index(n)] if n in theirs else f for n, f in zip(ours, found, strict=True)]
    rows = [each[0] for each in found if len(each) == 1]
    if len(set(rows)) < len(ours):
        raise UserError(
            f"the trained head's labels are {', '.join(theirs[:8])}, and the data's classes are "
            f"{', '.join(ours[:8])}.\nList the data's in the head's order with "
            "'dataset.classes=[...]', and add model.classes=null to pair them by position."
        )
    for parameter in model.get_submodule(_head_name(model, len(rows))).parameters():
        parameter.data = parameter.data[rows]
    return True


def _head_name(model: nn.Module, outputs: int) -> str:
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    return [name for name, layer in layers if len(layer.weight) == outputs][-1]


def _at_its_commit(name: str) -> str:
    return "@".join(filter(None, hub_commit(name)))


def _pretrained_cfg(model: nn.Module, weights: Any) -> dict[str, Any]:
    """What torchvision's weights declare, under timm's names, which evenstep reads."""
    steps = weights.transforms()
    settings = ("transform_input", "image_size")
    return {
        "mean": steps.mean,
        "std": steps.std,
        "input_size": [3, steps.crop_size[0], steps.crop_size[0]],
        "crop_pct": steps.crop_size[0] / steps.resize_size[0],
        "interpolation": steps.interpolation.value,
        "built_with": {name: getattr(model, name) for name in settings if hasattr(model, name)},
    }


def _grey_as_colour(_model: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].expand(-1, 3, -1, -1)
