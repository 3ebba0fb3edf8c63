"""Datasets: what record `i` is."""

from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.folders import image_folder
from evenstep.sources.manifests import manifest
from evenstep.sources.npy import array_files
from evenstep.sources.parts import Parts
from evenstep.sources.shards import tar_shards

__all__ = ["ArrayDataset", "Parts", "array_files", "image_folder", "manifest", "tar_shards"]
