"""The public names of the CIFAR reader."""

from evenstep.sources.formats.cifar import read_cifar_batch, read_cifar_names

__all__ = ["read_cifar_batch", "read_cifar_names"]
