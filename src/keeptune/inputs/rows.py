"""What a row is once read, whatever file and form it came from."""

from dataclasses import dataclass
from typing import Any

from keeptune.errors import InputError

Message = dict[str, Any]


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


@dataclass(frozen=True)
class Skipped:
    """A row that cannot be used. The reason gives the cure and never quotes the row's text."""

    file: str
    line: int
    reason: str


def nothing_to_learn(name: str, first: Skipped | None) -> InputError:
    cause = f"{first.file}, line {first.line}: {first.reason}." if first else "It has no rows."
    return InputError(f"Nothing is left to learn in {name}. {cause}")
