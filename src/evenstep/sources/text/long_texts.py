"""Tokenizes a text of any length in parts, with the tokens that it would get in one call.

It cuts after a word, where a trial on the text around the cut shows that no token spans it. Each
part is then tokenized behind the text before it, since many tokenizers mark a text's start.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from evenstep.errors import UserError
from evenstep.sources.text.tokenizer import encode, is_bytes

_AROUND = 256  # characters on each side of a cut
_AFTER_A_WORD = re.compile(r"(?<=\w)\W")
_CUTS_TO_TRY = 32
_PARTS_AT_ONCE = 8  # a fast tokenizer shares them out over the cores
_LONGEST_PART = 2**24


def encode_in_parts(
    tokenizer: Any, blocks: Iterator[str], starts: bool, place: str
) -> Iterator[list[int]]:
    """`blocks` are the text, cut anywhere. `starts` is as for `encode`."""
    if is_bytes(tokenizer):
        yield from (encode(tokenizer, [block])[0] for block in blocks)
        return
    first = next(blocks)
    before, after = _special_tokens(tokenizer, first[:_AROUND] + "a", starts)
    yield before
    parts = _parts(tokenizer, itertools.chain([first], blocks), place)
    while batch := list(itertools.islice(parts, _PARTS_AT_ONCE)):
        encoded = encode(tokenizer, [text for text, _ in batch], starts=False)
        yield from (tokens[skip:] for tokens, (_, skip) in zip(encoded, batch, strict=True))
    yield after


def _special_tokens(tokenizer: Any, sample: str, starts: bool) -> tuple[list[int], list[int]]:
    (whole,), (inner,) = (encode(tokenizer, [sample], each) for each in (starts, False))
    at = next(at for at in range(len(whole) + 1) if whole[at : at + len(inner)] == inner)
    return whole[:at], whole[at + len(inner) :]


def _parts(tokenizer: Any, blocks: Iterable[str], place: str) -> Iterator[tuple[str, int]]:
    """Each part's text, and how many of its first tokens belong to the part before."""
    text, skip = "", 0
    for block in blocks:
        start = len(text) + _AROUND
        text += block
        if (found := _cut(tokenizer, text, start)) is not None:
            yield text[: found[0]], skip
            text, skip = text[found[0] - _AROUND :], found[1]
        elif len(text) > _LONGEST_PART:
            raise UserError(
                f"{place} has over {_LONGEST_PART:,} characters in a row without a word's end, at "
                "which it could be cut for the tokenizer.\nCut it into several documents."
            )
    yield text, skip


def _cut(tokenizer: Any, text: str, start: int) -> tuple[int, int] | None:
    """A place from `start` on, and the number of tokens in the `_AROUND` characters before it."""
    ends = _AFTER_A_WORD.finditer(text, start, len(text) - _AROUND)
    for at in (end.start() for end in itertools.islice(ends, _CUTS_TO_TRY)):
        trials = [text[at - _AROUND : at], text[at - _AROUND : at + _AROUND]]
        left, both = encode(tokenizer, trials, starts=False)
        if both[: len(left)] == left:
            return at, len(left)
    return None
