"""Augmentations. Every random choice is keyed on the record's position."""

from evenstep.augment.base import Augment, Place
from evenstep.augment.crop_flip import CropFlip, Normalize
from evenstep.augment.resized_crop import ResizedCrop

__all__ = ["Augment", "CropFlip", "Normalize", "Place", "ResizedCrop"]
