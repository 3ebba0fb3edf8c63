"""A character-level language model: its data, its network and its task."""

import hashlib
import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from evenstep.errors import UserError, require_at_least


class Text(Dataset[dict[str, torch.Tensor]]):
    """Windows of a file's bytes. The last tenth of the file is for validation.

    A training window starts at every byte; validation windows do not overlap.

    Args:
        path: The text file. None uses Python's built-in help pages.
        context: The number of input bytes in a window. One more is added for the last target.
        split: `train` or `val`.
    """

    vocabulary_size = 256

    def __init__(self, path: str | None, context: int, split: Literal["train", "val"]) -> None:
        require_at_least("dataset.context", context, 1)
        content = np.frombuffer(_read(path), np.uint8)
        cut = len(content) * 9 // 10
        if len(content) - cut <= context:
            raise UserError(f"{path} is too short for dataset.context={context}. Lower it.")
        self.content = content[:cut] if split == "train" else content[cut:]
        self.content_id = hashlib.sha256(self.content.data).hexdigest()  # a resume refuses another
        self.context, self.stride = context, 1 if split == "train" else context
        # So that a holdout leaves a gap between the windows of its two sides.
        self.overlapping_records = context // self.stride

    def __len__(self) -> int:
        return (len(self.content) - self.context - 1) // self.stride + 1

    def __getitem__(self, record: int) -> dict[str, torch.Tensor]:
        start = record * self.stride
        return {"tokens": torch.tensor(self.content[start : start + self.context + 1]).long()}

    def text_of(self, record: int) -> str:
        """For `evenstep show`."""
        return bytes(self[record]["tokens"].tolist()).decode(errors="replace")


def _read(path: str | None) -> bytes:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"dataset.root={path} cannot be read: {error.strerror}.") from error


class CharTransformer(nn.Module):
    """A small causal transformer with learned position embeddings.

    Args:
        vocabulary_size: The number of distinct tokens.
        context: The longest input, in tokens.
        width: The embedding size.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
    """

    def __init__(
        self, vocabulary_size: int, context: int, width: int = 96, layers: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.places = nn.Parameter(torch.zeros(context, width))
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary_size))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.embedding(tokens) + self.places[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


class NextToken:
    """Next-token prediction with cross-entropy, averaged over tokens rather than records."""

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        if "tokens" not in batch:
            raise UserError(
                "task=language_model is for dataset=text.\nFor dataset=tokens, use "
                "model=huggingface task=causal_lm, as experiment=gpt does."
            )
        inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:].flatten()
        logits = model(inputs).flatten(0, 1)
        return functional.cross_entropy(logits, targets, reduction="sum"), len(targets)

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        return {"bits_per_token": float(outputs["loss"] / outputs["weight"]) / math.log(2)}
