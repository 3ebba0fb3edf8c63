"""Embeddings of texts, learned from pairs with CLIP's loss. A record is a tuple of two strings."""

import ast
import math
import re
import sysconfig
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional


def docstrings_and_code(split: Literal["train", "val"]) -> list[tuple[str, str]]:
    """Functions of Python's library: a docstring's first paragraph, and the code without it.

    Args:
        split: `train`, or `val` for those of every tenth file.
    """
    pairs: dict[str, tuple[int, str]] = {}
    for number, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                node.body = node.body[1:] or [ast.Pass()]
                pairs.setdefault(text.partition("\n\n")[0], (number, ast.unparse(node)))
    return [(text, code) for text, (n, code) in pairs.items() if (n % 10 == 0) == (split == "val")]


class BagOfWords(nn.Module):
    """A text's embedding is a weighted sum of those of its words, which are hashed.

    Args:
        width: The embedding's length.
        buckets: How many embeddings the words share.
        temperature: Its first value. It is learned.
    """

    def __init__(self, width: int = 256, buckets: int = 8192, temperature: float = 0.07) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(buckets, width))
        self.log_weights = nn.Parameter(torch.zeros(buckets))
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature)))

    def forward(self, texts: Sequence[str]) -> torch.Tensor:
        bags = [[zlib.crc32(word.encode()) for word in words_of(text)] for text in texts]
        device = self.words.device
        numbers = [number % len(self.words) for bag in bags for number in bag]
        words = torch.tensor(numbers, dtype=torch.long, device=device)
        starts = torch.tensor([0, *map(len, bags[:-1])], device=device).cumsum(0)
        weights = self.log_weights[words].exp()
        return functional.embedding_bag(
            words, self.words, starts, mode="sum", per_sample_weights=weights
        )


def words_of(text: str) -> list[str]:
    """The first five letters of each, once. `readLines` and `read_lines` are two words."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return sorted({word[:5] for word in words})


class Contrastive:
    """Each text must pick its partner from all those of the whole batch, in both directions."""

    best_metric, best_mode = "val/accuracy", "max"

    def encode(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        left, right = (functional.normalize(model(texts).float()) for texts in batch)
        return {"left": left, "right": right}

    predict = encode

    def batch_loss(self, model: Any, encoded: Any) -> tuple[torch.Tensor, int, dict[str, Any]]:
        scale = model.log_scale.exp().clamp(max=100)
        logits = scale * encoded["left"] @ encoded["right"].T
        partners = torch.arange(len(logits), device=logits.device)
        losses = [
            functional.cross_entropy(m, partners, reduction="sum") for m in (logits, logits.T)
        ]
        sums = {
            "accuracy": (logits.argmax(1) == partners).sum(),
            "temperature": len(logits) / scale,
        }
        return (losses[0] + losses[1]) / 2, len(logits), sums
