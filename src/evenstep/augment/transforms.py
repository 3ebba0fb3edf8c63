"""torchvision's v2 transforms, or any other callables on an image."""

from collections.abc import Callable
from typing import Any

import torch

from evenstep.augment.base import Place
from evenstep.augment.crop_flip import Normalize
from evenstep.augment.when import When, is_on
from evenstep.clock.durations import DurationText, parse_duration
from evenstep.clock.plan import Plan
from evenstep.errors import UserError
from evenstep.sources.images import image_tensor, input_of, with_input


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
    """

    per_record = True

    def __init__(
        self,
        train: list[Any],
        val: list[Any] | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        when: When | None = None,
    ) -> None:
        super().__init__(mean, std)
        self.train, self.val, self.transforms_when = train, val or [], when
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
        image = image_tensor(input_of(item))
        for step in self.train if is_on(self.transforms_when, place) else self.val:
            image = (step.at(place.positions.start) if isinstance(step, Ramp) else step)(image)
        return with_input(item, image_tensor(image))

    def batch(self, batch: Any, place: Place) -> Any:
        return batch if self.normalizes_itself else super().batch(batch, place)

    def denormalize(self, images: torch.Tensor) -> torch.Tensor:
        return images if self.normalizes_itself else super().denormalize(images)
