"""Datasets, and readers of the supported file formats."""

from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.formats.folders import image_folder
from evenstep.sources.formats.manifests import manifest
from evenstep.sources.formats.npy import array_files
from evenstep.sources.formats.shards import tar_shards
from evenstep.sources.parts import Parts

__all__ = ["ArrayDataset", "Parts", "array_files", "image_folder", "manifest", "tar_shards"]
