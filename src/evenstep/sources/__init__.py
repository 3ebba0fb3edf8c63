"""Datasets, and readers of the supported file formats."""

from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.formats.folders import image_folder
from evenstep.sources.formats.manifests import manifest
from evenstep.sources.formats.npy import array_files
from evenstep.sources.formats.shards import tar_shards
from evenstep.sources.parts import Parts
from evenstep.sources.text.huggingface import huggingface, pad
from evenstep.sources.text.token_rows import tokens
from evenstep.sources.text.tokenizer import load_tokenizer

__all__ = [
    "ArrayDataset",
    "Parts",
    "array_files",
    "huggingface",
    "image_folder",
    "load_tokenizer",
    "manifest",
    "pad",
    "tar_shards",
    "tokens",
]
