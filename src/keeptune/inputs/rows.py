"""A row once it is read, whatever file and form it came from, and the hash that identifies it."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from keeptune.errors import InputError

Message = dict[str, Any]

# Blocks of whole words. Splitting a long row all at once would take ten times its size in memory.
_BLOCK = re.compile(r"\S.{0,65536}\S*", re.DOTALL)


@dataclass(frozen=True)
class Text:
    """A document. Every token carries loss."""

    text: str


@dataclass(frozen=True)
class Conversation:
    """Turns in the shape that chat templates take. Every prompt-and-answer form becomes one.

    A message has `role` (system, user, assistant or tool) and `content`, always a string, and may have a
    `name`. A tool's result may have `tool_call_id`. An assistant message may have `reasoning_content`, and
    `tool_calls`, each `{"type": "function", "function": {"name": str, "arguments": dict}}`, perhaps with an
    `id`. It carries loss unless `train` is False; `masked` gives, by field, spans of characters that do not.
    """

    messages: list[Message]
    tools: list[Message] | None = None
    options: dict[str, Any] | None = None  # variables for the chat template, such as enable_thinking

    @classmethod
    def of(cls, prompt: str, answer: str) -> "Conversation":
        return cls([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])


@dataclass(frozen=True, kw_only=True)
class Preference(Conversation):
    """Two answers to one prompt. As a conversation, it is the prompt, without loss, and the chosen answer."""

    chosen_turns: int  # how many of the last messages are the chosen answer
    rejected: list[Message]

    def rejection(self) -> Conversation:
        """The same prompt, with the rejected answer."""
        return Conversation([*self.messages[: -self.chosen_turns], *self.rejected], self.tools, self.options)


@dataclass(frozen=True)
class Cloze:
    """Running text whose last words are the answer. It never goes through a chat template."""

    context: str
    continuation: str


@dataclass(frozen=True)
class Choice:
    """A multiple-choice question; `gold` is the index of the right choice."""

    query: str
    choices: list[str]
    gold: int


@dataclass(frozen=True)
class Labelled:
    """A text, or a pair of texts, with a class name."""

    text: str
    label: str
    pair: str | None = None


Content = Text | Conversation | Cloze | Choice | Labelled


@dataclass(frozen=True)
class Row:
    """`line` counts from 1: the line where the row starts, or its position where there are no lines."""

    content: Content
    file: str
    line: int
    group: str | None = None
    title: str = ""  # from a column of that name which has no role


@dataclass(frozen=True)
class Skipped:
    """A row that cannot be used. The reason says how to fix it and never quotes the row's text."""

    file: str
    line: int
    reason: str


def nothing_to_learn(name: str, first: Skipped | None) -> InputError:
    cause = f"{first.file}, line {first.line}: {first.reason}." if first else "It has no rows."
    return InputError(f"Nothing is left to learn in {name}. {cause}")


def chosen_alone(name: str) -> str:
    return f"{name} has preference pairs. Their chosen answers are used, and the rejected ones are not."


def content_digest(content: Content) -> int:
    """A 64-bit hash that ignores spacing. Case counts, since it has meaning in code and notation."""
    match content:
        case Text():
            parts = [content.text]
        case Conversation():
            turns = [message for message in content.messages if message["role"] != "system"]
            parts = [message["content"] + str(message.get("tool_calls") or "") for message in turns]
        case Cloze():
            parts = [content.context, content.continuation]
        case Choice():
            parts = [content.query, content.choices[content.gold]]
        case Labelled():
            parts = [content.text, content.pair or "", content.label]
    return text_digest(" ".join(" ".join(block.split()) for block in _BLOCK.findall(" ".join(parts))))


def text_digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")
