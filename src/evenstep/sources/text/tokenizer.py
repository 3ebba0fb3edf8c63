"""A Hugging Face tokenizer by name, or `bytes`, which needs nothing."""

import hashlib
import json
from functools import cache
from typing import Any

from evenstep.errors import UserError, missing_extra

BYTES = "bytes"


class _Bytes:
    """UTF-8 bytes as tokens, and 256 for the end of a document."""

    eos_token_id, pad_token_id = 256, None

    def __len__(self) -> int:
        return 257

    def __call__(self, texts: list[str], **_options: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [list(text.encode(errors="replace")) for text in texts]}

    def decode(self, tokens: list[int], **_options: Any) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


@cache
def load_tokenizer(name: str) -> Any:
    """The tokenizer.

    Args:
        name: A Hub name or a folder, or `bytes`.
    """
    if name == BYTES:
        return _Bytes()
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise missing_extra(f"the tokenizer {name}", "huggingface") from error
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"dataset.tokenizer={name} cannot be loaded: {cause}\n"
            "Name a Hub model, a folder, or bytes."
        ) from error


def identity_of(tokenizer: Any) -> str:
    """Changes whenever a text could get other tokens."""
    if isinstance(tokenizer, _Bytes):
        return BYTES
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        rules = tokenizer.get_vocab()
    else:  # the last call's options stay behind in these two
        rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    text = json.dumps([rules, type(tokenizer).__name__, tokenizer.eos_token_id], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
