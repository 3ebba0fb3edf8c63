"""Reads a row of a table as a conversation, in OpenAI's form, ShareGPT's or Alpaca's."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from evenstep.errors import UserError
from evenstep.sources.advice import listed
from evenstep.sources.formats.tables import simplified

AUTO = "auto"
Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "observation": "tool"},
}
_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
# Those of the user's turn, and that of the assistant's.
_PROMPT_COLUMNS = (
    (("instruction", "input"), "output"),
    (("instruction", "context"), "response"),
    (("prompt",), "completion"),
    (("prompt",), "response"),
)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Row:
    """Its cells, by headings in any case."""

    def __init__(self, cells: dict[str, Any], place: str) -> None:
        self.cells, self.place = cells, place
        self._headings = {simplified(heading): heading for heading in cells}

    def __contains__(self, column: str) -> bool:
        return simplified(column) in self._headings

    def get(self, column: str) -> Any:
        heading = column if column in self.cells else self._headings.get(simplified(column), column)
        cell = self.cells.get(heading)
        return cell if cell == cell else None  # pandas writes a missing value as NaN

    def require(self, key: str, column: str) -> Any:
        if column not in self:
            raise UserError(
                f"dataset.{key}={column}, but {self.place} has no such column.\n"
                f"It has {listed(self.cells, 8)}."
            )
        return self.get(column)

    def text(self, column: str) -> str:
        if not isinstance(cell := self.get(column), str | None):
            raise UserError(f"{self.place} has {str(cell)[:40]} in `{column}`, which is not text.")
        return cell or ""

    def items(self, column: str) -> list[Any]:
        """A CSV file holds a list as JSON."""
        cell = self.get(column) or []
        if isinstance(cell, str):
            with suppress(ValueError):
                cell = json.loads(cell)
        if not isinstance(cell, list):
            raise UserError(f"{self.place} has {str(cell)[:40]} in `{column}`, which is no list.")
        return cell


@dataclass(frozen=True)
class ConversationColumns:
    messages: str
    prompts: Sequence[str]
    answer: str

    def read(self, row: Row) -> Conversation:
        if self.messages != AUTO:
            row.require("messages_column", self.messages)
            return in_context(row, messages_of(row.items(self.messages), row.place))
        if self.prompts:
            for column in self.prompts:
                row.require("prompt_column", column)
            row.require("text_column", self.answer)
            return in_context(row, _exchange(row, self.prompts, self.answer))
        for column in _MESSAGE_COLUMNS:
            if row.get(column) is not None:
                return in_context(row, messages_of(row.items(column), row.place))
        for prompts, answer in _PROMPT_COLUMNS:
            if prompts[0] in row and answer in row:
                return in_context(row, _exchange(row, prompts, answer))
        raise UserError(
            f"{row.place} has no conversation. Its columns are {listed(row.cells, 8)}.\nName a "
            "column of messages with dataset.messages_column, or those of the two turns, as in "
            "'dataset.prompt_column=[question]' dataset.text_column=answer"
        )


def in_context(row: Row, messages: list[Message]) -> Conversation:
    """With the row's columns `system` and `tools`."""
    has_system = bool(messages) and messages[0]["role"] == "system"
    if not has_system and (system := row.text("system")):
        messages = [{"role": "system", "content": system}, *messages]
    return Conversation(messages, row.items("tools") or None)


def messages_of(items: list[Any], place: str) -> list[Message]:
    return [_message(item, f"{place}, message {n}") for n, item in enumerate(items, 1)]


def joined_prompt(parts: Sequence[str | None]) -> str:
    return "\n\n".join(part for part in parts if part)


def _exchange(row: Row, prompts: Sequence[str], answer: str) -> list[Message]:
    if isinstance(row.get(prompts[0]), list):
        return messages_of(row.items(prompts[0]) + row.items(answer), row.place)
    turns = [*row.items("history"), [joined_prompt(list(map(row.text, prompts))), row.text(answer)]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        raise UserError(f"{row.place} has a `history` that is no list of [prompt, answer] pairs.")
    items = [
        {"role": role, "content": text}
        for pair in turns
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return messages_of(items, row.place)


def _message(item: Any, place: str) -> Message:
    fields = item.items() if isinstance(item, dict) else ()
    message = {key: value for key, value in fields if value is not None}
    role = message.pop("from", None) or message.get("role")
    if role is None:
        raise UserError(
            f"{place} is {str(item)[:60]}, which has no role.\n"
            'Write it as {"role": "user", "content": "..."}.'
        )
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise UserError(f"{place} has the unknown role {role!r}.\nUse one of {', '.join(_ROLES)}.")
    content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"{place} has {str(content)[:60]} as its content, which is not text.")
    for call in message.get("tool_calls", ()):
        # OpenAI's files hold the arguments as JSON, which a template would quote a second time.
        with suppress(KeyError, TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | {"role": known, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
