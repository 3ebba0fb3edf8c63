"""Counter-based randomness: every random number is a hash of (seed, purpose, counter).

Checkpoints rely on these values never changing. `tests/samplers/test_golden.py` pins them.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]

STREAM_VERSION = 1

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_64_BITS = 2**64 - 1


@lru_cache(maxsize=256)
def root_key(seed: int, purpose: str) -> int:
    """A 64-bit key for one use of the seed. Different purposes give independent keys."""
    digest = hashlib.sha256(f"{seed}/{purpose}".encode()).digest()
    return int.from_bytes(digest[:8], "little")


def derive(key: int | Keys, counters: Ints | Keys | range) -> Keys:
    """One independent key for each counter."""
    mixed = np.asarray(counters).astype(np.uint64) * np.uint64(_GAMMA)
    mixed = mixed + np.asarray(key, dtype=np.uint64)
    mixed += np.uint64(_GAMMA)
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def derive_one(key: int, counter: int) -> int:
    """The same as `derive` for a single counter, without NumPy's overhead."""
    mixed = (key + (counter + 1) * _GAMMA) & _64_BITS
    mixed = (mixed ^ (mixed >> 30)) * _FIRST & _64_BITS
    mixed = (mixed ^ (mixed >> 27)) * _SECOND & _64_BITS
    return mixed ^ (mixed >> 31)


def uniform(keys: Keys) -> NDArray[np.float64]:
    """Converts keys to uniform floats in [0, 1)."""
    return (keys >> np.uint64(11)) * 2.0**-53


def below(keys: Keys, limits: Ints | int) -> Ints:
    """Converts keys to integers in [0, limit)."""
    return (keys % np.asarray(limits).astype(np.uint64)).astype(np.int64)


def seed_globals(seed: int, purpose: str, counter: int, device: torch.device | None = None) -> None:
    """Seeds the global generators of torch, NumPy and `random`, which user code draws from."""
    key = derive_one(root_key(seed, purpose), counter)
    # torch and NumPy take 32-bit seeds and share an algorithm, so each gets half of the key.
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)
    np.random.seed(key >> 32)
    random.seed(key)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(key)


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Puts the global generators back as they were. Too slow to use for each record."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
