"""Datasets: what record `i` is."""

from evenstep.sources.array_files import arrays
from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.folders import image_folder
from evenstep.sources.manifests import manifest
from evenstep.sources.parts import Parts
from evenstep.sources.shards import shards

__all__ = ["ArrayDataset", "Parts", "arrays", "image_folder", "manifest", "shards"]
