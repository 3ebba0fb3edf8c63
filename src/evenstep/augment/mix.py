"""Mixup and cutmix, on top of another augmentation."""

import math
import random
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from evenstep.augment.base import Augment, Place
from evenstep.augment.companions import refuse_companions
from evenstep.augment.when import When, is_on
from evenstep.errors import UserError, require_at_least
from evenstep.rng import derive_one, root_key


class Mix(Augment):
    """Mixes each image with its neighbour in the micro-batch. Labels become class probabilities.

    Whether to mix, the method and the mixing ratio are drawn once per step, for all ranks.

    Args:
        base: The augmentation to apply before mixing.
        num_classes: The number of classes, for one-hot labels.
        mixup_alpha: The alpha of mixup's Beta distribution. 0 turns mixup off.
        cutmix_alpha: The same for cutmix. If both are on, each step picks one at random.
        probability: The probability that a step is mixed.
        when: The part of the run in which to mix. None means the whole run.
    """

    def __init__(
        self,
        base: Augment,
        num_classes: int,
        mixup_alpha: float = 0.2,
        cutmix_alpha: float = 0.0,
        probability: float = 1.0,
        when: When | None = None,
    ) -> None:
        require_at_least("augment.mixup_alpha", mixup_alpha, 0)
        require_at_least("augment.cutmix_alpha", cutmix_alpha, 0)
        if not 0 <= probability <= 1:
            raise UserError(f"augment.probability={probability}, but it must be from 0 to 1.")
        self.base, self.num_classes, self.probability, self.when = (
            base,
            num_classes,
            probability,
            when,
        )
        self.alphas = [
            (is_cutmix, a) for is_cutmix, a in ((False, mixup_alpha), (True, cutmix_alpha)) if a
        ]
        self.per_record = base.per_record or type(self).record is not Mix.record
        self.scales_images = base.scales_images
        self.mixes_records = bool(self.alphas)

    def record(self, item: Any, place: Place) -> Any:
        return self.base.record(item, place)

    def batch(self, batch: Any, place: Place) -> Any:
        return self.mix(self.base.batch(batch, place), place)

    def describe_batch(self, batch: Any) -> list[str]:
        return self.base.describe_batch(batch)

    def denormalize(self, images: torch.Tensor) -> torch.Tensor:
        return self.base.denormalize(images)

    def mix(self, batch: Any, place: Place) -> Any:
        first = replace(place, positions=range(place.batch_start, place.batch_start + 1))
        draws = random.Random(derive_one(root_key(place.seed, "mix"), place.batch_start))
        if not (self.alphas and is_on(self.when, first) and draws.random() < self.probability):
            return batch
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise UserError("augment=mixup needs (image, label) pairs. Use another augment.")
        refuse_companions(batch, self)
        images, labels = batch
        is_cutmix, alpha = self.alphas[int(draws.random() * len(self.alphas))]
        kept_share = draws.betavariate(alpha, alpha)
        if is_cutmix:
            images, kept_share = _paste(images, kept_share, draws)
        else:
            images = images.roll(1, 0).lerp_(images, kept_share)
        are_classes = labels.ndim == 1 and not labels.is_floating_point()
        soft = functional.one_hot(labels, self.num_classes).float() if are_classes else labels
        return [images, soft.roll(1, 0).lerp_(soft, kept_share)]


def _paste(
    images: torch.Tensor, kept_share: float, draws: random.Random
) -> tuple[torch.Tensor, float]:
    """Cutmix: pastes a box from each neighbour. Also returns the fraction of pixels kept."""

    def side(length: int) -> slice:
        centre, half = int(draws.random() * length), int(length * math.sqrt(1 - kept_share) / 2)
        return slice(max(centre - half, 0), min(centre + half, length))

    box = ..., side(images.shape[-2]), side(images.shape[-1])
    mixed = images.clone()
    mixed[box] = images[box].roll(1, 0)
    return mixed, 1 - images[box].numel() / images.numel()
