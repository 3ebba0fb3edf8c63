"""The random generators that a dataset or a transform holds as attributes."""

import random
from typing import Any

import numpy as np
import torch

from evenstep.attributes import find_inside
from evenstep.rng import derive_one, root_key

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def generators_in(*owners: object) -> list[Any]:
    found = find_inside(owners, lambda each: isinstance(each, _KINDS)).values()
    return [each for each in found if each is not torch.default_generator]


def seed_generators(generators: list[Any], seed: int, purpose: str, counter: int) -> None:
    """In place, since other objects may share them. Each gets a seed of its own."""
    for number, generator in enumerate(generators):
        key = derive_one(root_key(seed, f"{purpose} generator {number}"), counter)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(key).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(key)
        else:
            generator.seed(key & 0xFFFFFFFF)  # all that NumPy's RandomState takes
