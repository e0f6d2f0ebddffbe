"""Finding where each turn's words lie in a rendered conversation, by rendering it once more with marks.

Searching for the words themselves would be misled by a prompt that repeats them, and by escaping.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from keeptune.inputs.rows import Conversation, Message

Span = tuple[int, int]
Kind = Literal["prompt", "thought", "text", "call", "masked"]

# Templates test whether a turn starts or ends with these, so the marks go inside them.
_OPENING = re.compile(r"\s*(?:<tool_response>\s*)?")
_CLOSINGS = "</tool_response>", "/nothink", "/no_think"


@dataclass(frozen=True)
class Piece:
    """A stretch of one turn. Any turn but the assistant's is one "prompt"; of a call, it is the name."""

    turn: int
    kind: Kind
    tail: str = ""  # what the turn's text has after it
    start: int = -1
    end: int = -1


class Landmarks:
    """`marked` is the conversation with a word before and after each piece. `text` is its plain rendering."""

    def __init__(self, conversation: Conversation, text: str) -> None:
        self._word = "keeptunemark"  # plain letters, which no template escapes
        while self._word in text:
            self._word += "s"
        self._pieces: list[Piece] = []
        messages = [self._message(turn, message) for turn, message in enumerate(conversation.messages)]
        self.marked = Conversation(messages, conversation.tools, conversation.options)

    def locate(self, rendered: str) -> tuple[str, list[Piece], list[Piece]]:
        """The text without the marks, the pieces in it by position, and those that were left out."""
        parts = re.split(f"{self._word}([0-9]+)x", rendered)
        places: dict[int, int] = {}
        position = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            # A call's name may come again, over its result.
            places.setdefault(int(number), position)
        found, missing = [], []
        for index, piece in enumerate(self._pieces):
            if 2 * index in places and 2 * index + 1 in places:
                found.append(replace(piece, start=places[2 * index], end=places[2 * index + 1]))
            else:
                missing.append(piece)
        return "".join(parts[::2]), sorted(found, key=lambda piece: piece.start), missing

    def _message(self, turn: int, message: Message) -> Message:
        content, masked = message["content"], message.get("masked", {})
        if message["role"] != "assistant":
            start, end = _prompt(content)
            words = self._wrap(content[start:end], Piece(turn, "prompt", content[end:]))
            return message | {"content": content[:start] + words + content[end:]}
        stretches = list(_answer(content, alone=not message.get("tool_calls")))
        marked = message | {"content": self._text(turn, content, stretches, masked.get("content", ()))}
        if thought := message.get("reasoning_content"):
            whole: list[tuple[Kind, Span]] = [("thought", _stripped(thought, 0, len(thought)))]
            marked["reasoning_content"] = self._text(
                turn, thought, whole, masked.get("reasoning_content", ())
            )
        if calls := message.get("tool_calls"):
            names = [self._wrap(call["function"]["name"], Piece(turn, "call")) for call in calls]
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": name}}
                for call, name in zip(calls, names, strict=True)
            ]
        return marked

    def _text(self, turn: int, text: str, stretches: list[tuple[Kind, Span]], masked: list[Span]) -> str:
        parts, done = [], 0
        for kind, (start, end) in stretches:
            inner, position = [], start
            for left, right in ((max(left, start), min(right, end)) for left, right in masked):
                if left < right:
                    inner += [text[position:left], self._wrap(text[left:right], Piece(turn, "masked"))]
                    position = right
            parts += [text[done:start], self._wrap("".join([*inner, text[position:end]]), Piece(turn, kind))]
            done = end
        return "".join([*parts, text[done:]])

    def _wrap(self, text: str, piece: Piece) -> str:
        number = 2 * len(self._pieces)
        self._pieces.append(piece)
        return f"{self._word}{number}x{text}{self._word}{number + 1}x"


def _stripped(text: str, start: int, end: int) -> Span:
    """Templates trim, and a mark outside the white space would stop them."""
    words = text[start:end].rstrip()
    return start + len(words) - len(words.lstrip()), start + len(words)


def _prompt(content: str) -> Span:
    words = content.rstrip()
    for closing in _CLOSINGS:
        words = words.removesuffix(closing).rstrip()
    opening = _OPENING.match(words)
    return (opening.end() if opening else 0), len(words)


def _answer(content: str, alone: bool) -> Iterator[tuple[Kind, Span]]:
    """Templates cut an answer at its think tags, and may keep one side only."""
    before, closed, _ = content.partition("</think>")
    if closed and (thought := before.rpartition("<think>")[2]).strip():
        yield "thought", _stripped(content, len(before) - len(thought), len(before))
    text = content.rpartition("</think>")[2]
    if text.strip() or alone:
        yield "text", _stripped(content, len(content) - len(text), len(content))
