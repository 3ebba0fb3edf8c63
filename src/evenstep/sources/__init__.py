"""Datasets: what record `i` is."""

from evenstep.sources.arrays import ArrayDataset

__all__ = ["ArrayDataset"]
