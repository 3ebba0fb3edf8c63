"""Renders a conversation with the tokenizer's chat template, and finds the assistant's turns.

Few templates mark the turns, so they are found in the text. A turn starts where the model would be
asked to go on, and ends with the token that the template puts after an answer.
"""

import json
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from evenstep.errors import UserError
from evenstep.sources.text.conversations import Conversation, Message
from evenstep.sources.text.token_writer import Marked

# Some templates write today's date, which would make each day's run another. This is Llama 3's own.
_TODAY = date(2024, 7, 26)
_CODES = ("%Y", "%y", "%m", "%B", "%b", "%d", "%-d", "%A", "%a", "%H", "%M", "%S")
_FILLED = "".join(f".replace('{code}', '{_TODAY.strftime(code)}')" for code in _CODES)
_FIXED_DATE = "{% macro strftime_now(codes) %}{{ codes" + _FILLED + " }}{% endmacro -%}"
_ANSWER, _QUESTION = "Answer0f3a", "Question0f3a"  # stand-ins, which no template holds


class Chat:
    def __init__(self, tokenizer: Any, name: str) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise UserError(
                f"dataset.tokenizer={name} has no chat template.\nName one that has. For a base "
                "model, that of its instruction-tuned version usually fits."
            )
        if not tokenizer.is_fast:
            raise UserError(
                f"dataset.tokenizer={name} cannot say where its tokens lie in a text, so the "
                "assistant's turns cannot be found.\nName a version of it with a tokenizer.json."
            )
        self.tokenizer, self.name = tokenizer, name

    @property
    def identity(self) -> str:
        """Changes whenever a conversation could get another text."""
        return json.dumps([self.tokenizer.chat_template, self.tokenizer.special_tokens_map])

    def tokenize(self, conversation: Conversation, place: str, first: int = 0) -> Marked:
        """The assistant's turns before the message `first`, or with `weight: 0`, bear no loss."""
        messages = conversation.messages
        numbers = [
            number
            for number, message in enumerate(messages)
            if message["role"] == "assistant" and message.get("weight", 1) and number >= first
        ]
        if not any(messages[n]["content"].strip() or "tool_calls" in messages[n] for n in numbers):
            raise UserError(
                f"{place} has no assistant turn to learn from.\nGive it one, or remove the row."
            )
        try:
            text = self._render(conversation)
        except Exception as error:  # a template raises what it likes
            raise UserError(f"{place}: the chat template of {self.name} says: {error}") from error
        for number, message in enumerate(messages):
            if message["content"].strip() not in text and self._is_left_out(conversation, number):
                raise UserError(
                    f"{place}: the chat template of {self.name} leaves out message {number + 1}, "
                    f"whose role is {message['role']}.\nMove its text into a message of the user."
                )
        spans = [self._span(conversation, number, text, place) for number in numbers]
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            if self._render(conversation, tokenize=True, return_dict=False) != encoded["input_ids"]:
                raise UserError(
                    f"{place} has a special token in a message, which {self.name} would take for "
                    "plain text.\nRemove it, or the row."
                )
        starts, stops = np.array(encoded["offset_mapping"]).T
        turns = [
            (int(stops.searchsorted(start, "right")), int(starts.searchsorted(stop)))
            for start, stop in spans
        ]
        return Marked(encoded["input_ids"], turns)

    def _span(self, whole: Conversation, number: int, text: str, place: str) -> tuple[int, int]:
        start = self._start(whole, number, text)
        stop = None if start is None else self._stop(whole, number, text, start)
        if start is None or stop is None:
            raise UserError(
                f"{place}: message {number + 1} cannot be found, with an end token, in what the "
                f"chat template of {self.name} makes of it.\nName a tokenizer with another "
                "template, or render the rows yourself, for dataset.prompt_column and text_column."
            )
        return start, stop

    def _start(self, whole: Conversation, number: int, text: str) -> int | None:
        before = whole._replace(messages=whole.messages[:number])
        if self._has_generation_prompt:
            if (asked := self._try(before, prompts=True)) and text.startswith(asked):
                return len(asked)
        # The template asks in other words than it stores, or moves a part to the last turn.
        head, found, _ = self._with_stand_in(whole, number).partition(_ANSWER)
        return len(head) if found and text.startswith(head) else None

    def _stop(self, whole: Conversation, number: int, text: str, start: int) -> int | None:
        through = self._try(whole._replace(messages=whole.messages[: number + 1]))
        limit = len(through) if through and text.startswith(through) else len(text)
        # Past the content, which may hold an end token of its own.
        content = whole.messages[number]["content"].strip()
        if (at := text.find(content, start, limit)) >= 0 and self._has_no_end(text[start:at]):
            start = at + len(content)
        ends = [(text.find(end, start, limit), end) for end in self._end_tokens]
        return min((at + len(end) for at, end in ends if at >= 0), default=None)

    def _has_no_end(self, text: str) -> bool:
        return not any(end in text for end in self._end_tokens)

    @cached_property
    def _has_generation_prompt(self) -> bool:
        question = Conversation([_message("user", _QUESTION)])
        return self._try(question) != self._try(question, prompts=True)

    @cached_property
    def _end_tokens(self) -> set[str]:
        """What follows an answer: at the conversation's end, and before another question."""
        exchange = [_message("user", "?"), _message("assistant", _ANSWER)]
        last = self._try(Conversation(exchange)).partition(_ANSWER)[2]
        longer = self._try(Conversation([*exchange, _message("user", _QUESTION)]))
        between = longer.partition(_ANSWER)[2].partition(_QUESTION)[0]
        special = [token for token in self.tokenizer.get_added_vocab() if token.strip()]

        def first_in(text: str) -> str:
            present = (token for token in special if token in text)
            return min(present, key=lambda token: (text.find(token), -len(token)), default="")

        if not (end := first_in(last)):
            return {last.strip() or last} - {""}
        return {end, first_in(between)} - {""}

    def _is_left_out(self, whole: Conversation, number: int) -> bool:
        """A template may also rewrite a message, as those do that drop earlier reasoning."""
        text = self._with_stand_in(whole, number)
        return bool(text) and _ANSWER not in text

    def _with_stand_in(self, whole: Conversation, number: int) -> str:
        messages = list(whole.messages)
        messages[number] = _message(messages[number]["role"], _ANSWER)
        return self._try(whole._replace(messages=messages))

    def _try(self, conversation: Conversation, prompts: bool = False) -> str:
        try:
            return self._render(conversation, prompts)
        except Exception:  # it may refuse a part of a conversation that it takes whole
            return ""

    def _render(self, conversation: Conversation, prompts: bool = False, **options: Any) -> Any:
        template = self.tokenizer.get_chat_template(tools=conversation.tools)
        return self.tokenizer.apply_chat_template(
            conversation.messages,
            tools=conversation.tools,
            add_generation_prompt=prompts,
            chat_template=_FIXED_DATE + template if "strftime_now" in template else template,
            **{"tokenize": False} | options,
        )


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
