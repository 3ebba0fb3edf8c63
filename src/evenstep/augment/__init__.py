"""Augmentations. Every random choice depends only on the seed and the record's position."""

from evenstep.augment.base import Augment, Place
from evenstep.augment.crop_flip import CropFlip, Normalize
from evenstep.augment.mix import Mix
from evenstep.augment.resized_crop import ResizedCrop
from evenstep.augment.transforms import Ramp, Transforms
from evenstep.augment.when import When

__all__ = [
    "Augment",
    "CropFlip",
    "Mix",
    "Normalize",
    "Place",
    "Ramp",
    "ResizedCrop",
    "Transforms",
    "When",
]
