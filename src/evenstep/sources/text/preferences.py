"""`dataset=preferences`: prompts, each with a chosen and a rejected answer."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from evenstep.errors import UserError, require_at_least
from evenstep.rng import Keys
from evenstep.sources.record_keys import keys_of
from evenstep.sources.text.chat import Chat
from evenstep.sources.text.conversations import Message, Row, in_context, messages_of
from evenstep.sources.text.documents import Documents
from evenstep.sources.text.hub import Source, SplitNames
from evenstep.sources.text.huggingface import IGNORED
from evenstep.sources.text.text_tables import Quoting, TextOptions
from evenstep.sources.text.token_cache import TokenCache
from evenstep.sources.text.token_rows import learned, marked_text
from evenstep.sources.text.token_writer import Marked
from evenstep.sources.text.tokenizer import encode, load_tokenizer

_SIDES = ("chosen", "rejected")


def preferences(
    tokenizer: str,
    split: str = "train",
    name: str | None = None,
    root: str | None = None,
    subset: str | None = None,
    splits: SplitNames | None = None,
    prompt_column: str | None = "prompt",
    chosen_column: str = "chosen",
    rejected_column: str = "rejected",
    as_chat: bool = False,
    context: int = 1024,
    too_long: Literal["refuse", "skip"] = "refuse",
    split_column: str | bool | None = None,
    header: list[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    quoting: Quoting | None = None,
) -> "Pairs | None":
    """One split, tokenized once. An item has `input_ids` and `labels` for each of the two.

    `tokens` explains `tokenizer`, `split`, `name`, `root`, `subset`, `splits`, `split_column`,
    `header`, `delimiter`, `encoding` and `quoting`.

    Args:
        prompt_column: Texts, or lists of messages. With None, a prompt is what both answers start
            with, as it is for lists of messages that hold their prompts themselves.
        chosen_column: The better answers: texts, or lists of messages.
        rejected_column: The worse ones.
        as_chat: Whether texts are put through the chat template too, as lists of messages are.
        context: The most tokens in a prompt with an answer.
        too_long: What becomes of a pair that has more.
    """
    require_at_least("dataset.context", context, 2)
    options = TextOptions(header, delimiter, encoding, quoting=quoting)
    source = Source(name, root, subset, splits, {}, split_column, options, whole_rows=True)
    own = load_tokenizer(tokenizer)
    reader = _PairReader(tokenizer, prompt_column, chosen_column, rejected_column, as_chat)
    rules = f"{reader} {reader.chat.identity if getattr(own, 'chat_template', None) else ''}"
    if (cache := Documents(source, split, own, reader.tokenize, rules).cache()) is None:
        return None
    pairs = Pairs(cache, tokenizer, context, too_long)
    pairs.plan_notes.insert(0, f"dataset.{split} is read from {source.label(split)}.")
    return pairs


@dataclass(frozen=True)
class _PairReader:
    tokenizer: str
    prompt: str | None
    chosen: str
    rejected: str
    as_chat: bool

    @cached_property
    def chat(self) -> Chat:
        return Chat(self._tokenizer, self.tokenizer)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer)

    def tokenize(self, row: Row) -> list[Marked]:
        columns = {"chosen_column": self.chosen, "rejected_column": self.rejected}
        answers = [row.require(key, column) for key, column in columns.items()]
        for column, answer in zip(columns.values(), answers, strict=True):
            if not answer or (isinstance(answer, str) and not answer.strip()):
                raise UserError(
                    f"{row.place} has no answer in `{column}`. Give it one, or remove it."
                )
        prompt = None if self.prompt is None else row.get(self.prompt)
        if self.as_chat or any(isinstance(cell, list | dict) for cell in (prompt, *answers)):
            return self._conversations(row, prompt, answers)
        if self.prompt is not None and self.prompt not in row:
            raise UserError(
                f"{row.place} has no column `{self.prompt}`.\nName it with dataset.prompt_column, "
                "or set that to null if both answers start with their prompt."
            )
        return self._texts(row)

    def _texts(self, row: Row) -> list[Marked]:
        prompt = "" if self.prompt is None else row.text(self.prompt)
        texts = [prompt + row.text(self.chosen), prompt + row.text(self.rejected), prompt]
        *sides, head = encode(self._tokenizer, texts)
        end = [self._tokenizer.eos_token_id]
        sides = [side if side[-1:] == end else side + end for side in sides]
        # A token may span the prompt's end.
        shared = _shared_length(*sides, *([] if self.prompt is None else [head]))
        return [Marked(side, [(min(shared, len(side) - 1), len(side))]) for side in sides]

    def _conversations(self, row: Row, prompt: Any, answers: list[Any]) -> list[Marked]:
        asked, sides = _messages(prompt, "user", row.place), []
        for answer in answers:
            messages = _messages(answer, "assistant", row.place)
            if messages[0]["role"] == "assistant":
                if not asked:
                    raise UserError(f"{row.place} has no prompt. Check dataset.prompt_column.")
                messages = asked + messages
            elif isinstance(prompt, list) and messages[: len(asked)] != asked:
                messages = asked + messages
            sides.append(in_context(row, messages))
        shared = _shared_length(*(side.messages[:-1] for side in sides))
        return [self.chat.tokenize(side, row.place, first=shared) for side in sides]


def _messages(cell: Any, role: str, place: str) -> list[Message]:
    if not cell:
        return []
    if not isinstance(cell, list | dict):
        cell = {"role": role, "content": cell}
    return messages_of(cell if isinstance(cell, list) else [cell], place)


def _shared_length(*sequences: Sequence[Any]) -> int:
    columns = zip(*sequences, strict=False)
    return len(
        list(itertools.takewhile(lambda items: items.count(items[0]) == len(items), columns))
    )


class Pairs:
    """The cache holds a row's two answers, each with the prompt, as neighbouring documents."""

    def __init__(self, cache: TokenCache, tokenizer: str, context: int, too_long: str) -> None:
        self.cache, self.tokenizer, self.content_id = cache, tokenizer, cache.facts["hash"]
        self.vocabulary_size = len(load_tokenizer(tokenizer))
        self.plan_notes: list[str] = []
        self._bounds = np.concatenate([[0], cache.array("ends")])
        longer = np.diff(self._bounds).reshape(-1, 2).max(1)
        if (long := longer > context).any():
            what = f"{long.sum():,} pair(s) are longer than dataset.context={context}"
            if too_long == "refuse":
                raise UserError(
                    f"{what}.\nThe first is {cache.place_of(2 * int(long.argmax()))}. Set "
                    f"dataset.context={longer.max()}, which the longest needs, or "
                    "dataset.too_long=skip."
                )
            self.plan_notes.append(f"{what}, and are left out.")
        self._firsts = 2 * np.flatnonzero(~long)
        self.lengths = 2 * longer[~long]

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, record: int) -> dict[str, dict[str, torch.Tensor]]:
        return {
            side: {
                "input_ids": torch.from_numpy(tokens),
                "labels": torch.from_numpy(np.where(is_learned, tokens, IGNORED)),
            }
            for side, (tokens, is_learned) in self._sides(record).items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the file again, rather than get a copy."""
        return {key: value for key, value in vars(self).items() if key != "_tokens"}

    def text_of(self, record: int) -> dict[str, str]:
        place = self.cache.place_of(int(self._firsts[record]))
        return {
            f"{place}, {side}": marked_text(self.tokenizer, *marked)
            for side, marked in self._sides(record).items()
        }

    @cached_property
    def content_keys(self) -> Keys:
        """Of the prompts, so that a holdout keeps all the pairs of one on the same side."""
        starts, lengths = self._bounds[self._firsts], self.cache.array("prompts")[self._firsts]
        spans = map(slice, starts, starts + np.maximum(lengths, 1))
        return keys_of(self._tokens[span].tobytes() for span in spans)

    @cached_property
    def _tokens(self) -> np.ndarray:
        return self.cache.array("tokens")

    def _sides(self, record: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        first = self._firsts[record]
        spans = itertools.pairwise(self._bounds[first : first + 3])
        return {
            side: (self._tokens[a:b].astype(np.int64), learned(a, b, a, self.cache.turns))
            for side, (a, b) in zip(_SIDES, spans, strict=True)
        }
