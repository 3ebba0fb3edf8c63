"""torchvision's v2 transforms, or any other callables on an image."""

import re
from collections.abc import Callable
from typing import Any

import torch

from evenstep.augment.base import Place
from evenstep.augment.companions import (
    beside_image,
    companions,
    is_plain_mask,
    is_tv_tensor,
    mask_tensor,
)
from evenstep.augment.crop_flip import Normalize
from evenstep.augment.when import When, is_on
from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.containers import map_leaves
from evenstep.errors import UserError
from evenstep.sources.images import image_tensor, input_of, with_input
from evenstep.sources.jpeg import Undecoded

_GEOMETRIC = (
    "Flip|Crop|Resize|Pad|Rotation|Affine|Perspective|Elastic|Aug|Compose|Apply|Choice|Order"
)


class Ramp:
    """An entry of a `Transforms` list that changes one argument linearly during the run.

    Args:
        plan: The run's plan, which converts durations to positions.
        transform: Builds the transform: a class, or a config with `_partial_: true`.
        argument: The name of the argument to change.
        start: Its first value. If `start` and `end` are both ints, values are rounded.
        end: Its last value.
        over: How long it takes to get from `start` to `end`.
    """

    def __init__(
        self,
        plan: Plan,
        transform: Callable[..., Any],
        argument: str,
        start: float,
        end: float,
        over: DurationText = "100%",
    ) -> None:
        self.transform, self.argument, self.start, self.end = transform, argument, start, end
        self.length = plan.to_position(parse_duration("augment.train.over", over))
        for position in (0, self.length):  # so that a bad argument fails now, not mid-run
            self.at(position)

    def at(self, position: int) -> Callable[[Any], Any]:
        value = self.start + (self.end - self.start) * min(position / self.length, 1)
        whole = isinstance(self.start, int) and isinstance(self.end, int)
        return self.transform(**{self.argument: round(value) if whole else value})


class Transforms(Normalize):
    """Applies a list of transforms to each image, then normalizes unless the list has a Normalize.

    Args:
        train: The transforms for training, in order.
        val: The transforms for validation. None means no transforms.
        mean: The mean to subtract, one value or one per channel. None uses ImageNet's.
        std: The standard deviation to divide by, in the same form. None uses ImageNet's.
        when: The part of the run that uses `train`. Outside it, training uses `val`.
        masks: Whether an array with the image's height and width is a mask, which moves with it.
            torchvision's `tv_tensors` always move.
    """

    per_record = True

    def __init__(
        self,
        train: list[Any],
        val: list[Any] | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        when: When | None = None,
        masks: bool = True,
    ) -> None:
        super().__init__(mean, std)
        self.train, self.val, self.transforms_when = train, val or [], when
        self.masks = masks
        names = [{type(each).__name__ for each in steps} for steps in (self.train, self.val)]
        if names[0] & {"MixUp", "CutMix"}:
            raise UserError(
                "augment.train has MixUp or CutMix, which need a batch. Use augment=mixup."
            )
        self.normalizes_itself = "Normalize" in names[0]
        if self.normalizes_itself != ("Normalize" in names[1]):
            raise UserError(
                "only one of augment.train and augment.val has a Normalize.\n"
                "Put it in both, or in neither and set augment.mean and augment.std."
            )

    def record(self, item: Any, place: Place) -> Any:
        listed = self.train if is_on(self.transforms_when, place) else self.val
        steps = [s.at(place.positions.start) if isinstance(s, Ramp) else s for s in listed]
        if isinstance(jpeg := input_of(item), Undecoded):
            image, steps = _decoded(jpeg, steps)
        else:
            image = image_tensor(input_of(item))
        for name, each in beside_image(item):
            if name.endswith("['boxes']") and self.masks and steps and not is_tv_tensor(each):
                raise UserError(
                    f"{name} would stay behind when the image moves.\nWrap it in torchvision."
                    "tv_tensors.BoundingBoxes or, if no transform moves the image, set "
                    "augment.masks=false."
                )
        if self._moving(with_input(item, image)):
            return self._transform_together(item, image, steps)
        for step in steps:
            image = step(image)
        return with_input(item, image_tensor(image))

    def describe_batch(self, batch: Any) -> list[str]:
        if not isinstance(input_of(batch), torch.Tensor):  # as a collate_fn of the user's left it
            return []
        notes = []
        if moving := self._moving(batch):
            notes.append(f"The transforms move {', '.join(moving)} with the image.")
            if own := [
                type(s).__name__ for s in self.train if not _is_v2(s) and type(s) is not Ramp
            ]:
                notes.append(f"{own[0]} is not a v2 transform, and gets the image alone.")
        return notes

    def _moving(self, item: Any) -> list[str]:
        if self.masks:
            return companions(item, input_of(item))
        return [name for name, each in beside_image(item) if is_tv_tensor(each)]

    def _transform_together(self, item: Any, image: torch.Tensor, steps: list[Any]) -> Any:
        from torchvision import tv_tensors

        size = tuple(image.shape[-2:])
        item = map_leaves(
            with_input(item, None),
            lambda each: self.masks and is_plain_mask(each, size),
            lambda each: tv_tensors.Mask(mask_tensor(each, size)),
        )
        for step in steps:
            if not _is_v2(step):
                _refuse_geometric_v1(step)
                image = step(image)
                continue
            try:
                item = step(with_input(item, tv_tensors.Image(image_tensor(image))))
            except TypeError as error:
                raise UserError(
                    f"{type(step).__name__} cannot take an image with its mask or boxes: {error}\n"
                    "Give a list without it, as in 'augment.train=[{_target_:torchvision."
                    "transforms.v2.RandomHorizontalFlip}]'. If that is not a mask, set "
                    "augment.masks=false."
                ) from error
            image = input_of(item)
        return with_input(item, image_tensor(image).as_subclass(torch.Tensor))

    def batch(self, batch: Any, place: Place) -> Any:
        return batch if self.normalizes_itself else super().batch(batch, place)

    def denormalize(self, images: torch.Tensor) -> torch.Tensor:
        return images if self.normalizes_itself else super().denormalize(images)


def _decoded(jpeg: Undecoded, steps: list[Any]) -> tuple[torch.Tensor, list[Any]]:
    """The image, and the steps that are left. A first random crop says which rows to decode."""
    from torchvision.transforms import v2

    if not steps or type(crop := steps[0]) is not v2.RandomResizedCrop:
        return jpeg.top(jpeg.size[0]).contiguous(), steps
    window = crop.make_params([torch.empty(3, *jpeg.size, dtype=torch.uint8)])
    top = jpeg.top(window["top"] + window["height"])
    # Channels-last resizes faster, to the same pixels. Later steps get the layout they expect.
    return crop.transform(top, window).contiguous(), steps[1:]


def _is_v2(step: object) -> bool:
    return any(
        each.__module__.startswith("torchvision.transforms.v2") for each in type(step).__mro__
    )


def _refuse_geometric_v1(step: object) -> None:
    name = type(step).__name__
    if type(step).__module__.startswith("torchvision") and re.search(_GEOMETRIC, name):
        raise UserError(
            f"torchvision.transforms.{name} would move the image, and leave its mask behind.\n"
            f"Use torchvision.transforms.v2.{name}."
        )
