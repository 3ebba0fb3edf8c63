"""The public names of the idx (MNIST) reader."""

from evenstep.sources.formats.idx import find_idx, read_idx

__all__ = ["find_idx", "read_idx"]
