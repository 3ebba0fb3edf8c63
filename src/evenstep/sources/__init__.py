"""Datasets, and readers of the supported file formats."""

from evenstep.sources.arrays import ArrayDataset
from evenstep.sources.formats.folders import image_folder
from evenstep.sources.formats.manifests import manifest
from evenstep.sources.formats.npy import array_files
from evenstep.sources.formats.shards import tar_shards
from evenstep.sources.holdout import hold_out
from evenstep.sources.hub_commits import hub_commit
from evenstep.sources.parts import Parts
from evenstep.sources.tabular.table import table
from evenstep.sources.text.huggingface import huggingface, pad
from evenstep.sources.text.preferences import preferences
from evenstep.sources.text.tokenizer import load_tokenizer
from evenstep.sources.text.tokens import tokens

__all__ = [
    "ArrayDataset",
    "Parts",
    "array_files",
    "hold_out",
    "hub_commit",
    "huggingface",
    "image_folder",
    "load_tokenizer",
    "manifest",
    "pad",
    "preferences",
    "table",
    "tar_shards",
    "tokens",
]
