"""A Hugging Face tokenizer by name, or `bytes` or `ids:SIZE`, which need nothing."""

import hashlib
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from evenstep.errors import UserError, missing_extra
from evenstep.sources.hub_commits import hub_commit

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


class _Ids:
    """For tokens whose tokenizer is not at hand. It knows only how many there are."""

    eos_token_id = pad_token_id = None

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __call__(self, *_texts: Any, **_options: Any) -> NoReturn:
        raise UserError(f"ids:{self.size} cannot tokenize a text. Name a tokenizer in its place.")

    def get_vocab(self) -> NoReturn:
        self()

    def decode(self, tokens: list[int], **_options: Any) -> str:
        return " ".join(map(str, tokens))


def load_tokenizer(name: str) -> Any:
    """The tokenizer.

    Args:
        name: A Hub name, which may end in `@revision`; a folder; `bytes`; or for token
            files without a tokenizer, the vocabulary's size, as in `ids:50257`.
    """
    if name == BYTES:
        return _Bytes()
    if size := re.fullmatch(r"ids:(\d+)", name):
        return _Ids(int(size[1]))
    if find_spec("transformers") is None:
        raise missing_extra(f"the tokenizer {name}", "huggingface")
    try:
        return _pretrained(*hub_commit(name), Path.cwd())
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"dataset.tokenizer={name} cannot be loaded: {cause}\n"
            "Name a Hub model, a folder, or bytes."
        ) from error


@cache
def _pretrained(name: str, revision: str | None, _relative_to: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, revision=revision)


def encode(
    tokenizer: Any, texts: list[str], starts: bool = True, **options: Any
) -> list[list[int]]:
    """A text that has its start token already, as from a chat template, gets no second one."""
    found = tokenizer(texts, add_special_tokens=starts, verbose=False, **options)["input_ids"]
    start = getattr(tokenizer, "bos_token", None) or getattr(tokenizer, "cls_token", None)
    if not (starts and start):
        return found
    twice = [tokenizer.convert_tokens_to_ids(start)] * 2
    return [
        ids[1:] if ids[:2] == twice and text.lstrip().startswith(start) else ids
        for text, ids in zip(texts, found, strict=True)
    ]


def is_bytes(tokenizer: Any) -> bool:
    return isinstance(tokenizer, _Bytes)


def identity_of(tokenizer: Any, class_name: str | None = None) -> str:
    """Changes whenever a text could get other tokens."""
    if is_bytes(tokenizer):
        return BYTES
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        rules = tokenizer.get_vocab()
    else:  # the last call's options stay behind in these two
        rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    parts = [rules, class_name or type(tokenizer).__name__, tokenizer.eos_token_id]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def has_identity(tokenizer: Any, identity: str) -> bool:
    """transformers 4 ends the names of its classes in `Fast`, and 5 does not."""
    name = type(tokenizer).__name__.removesuffix("Fast")
    return any(identity_of(tokenizer, each) == identity for each in (name, f"{name}Fast"))
