"""JSON of any size as a stream of events, parsed by ijson.

Its lexer and its parser are joined here, since its own events have no line and lose a number's spelling.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import ijson
from ijson.backends.python import Lexer, parse_value

from keeptune.errors import InputError
from keeptune.inputs.files import json_values, limits
from keeptune.inputs.files.records import Reading

REPEATED = object()
_PIECE = 1 << 15
_SIGNS = frozenset("{}[],:")
_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}
# The lexer lets go of its text only when a piece ends between two symbols, as it does after a key.
_AFTER_KEY = re.compile(r'[^\\]"(?=\s*:)')


class NotJson(InputError):
    def __init__(self, file: str, line: int, fault: str) -> None:
        super().__init__(
            f"{file}, line {line}: not valid JSON ({fault}). Correct it there, or export the file again."
        )


class Events:
    """`mark` is the bracket that comes next, "value" for a key or a plain value, and empty at the end."""

    def __init__(self, text: IO[str], reading: Reading) -> None:
        self._file = reading.file
        self._events = _events(_symbols(text, reading), reading.file)
        self.line, self.offset, self.mark, self._plain = next(self._events)

    def advance(self) -> None:
        self.line, self.offset, self.mark, self._plain = next(self._events)

    def value(self) -> Any:
        """The next whole value, or `REPEATED` if an object in it has a key twice."""
        self._first_line, self._last_offset = self.line, self.offset + limits.ROW_CHARACTERS
        self._repeated = False
        value = self._build(1)
        return REPEATED if self._repeated else value

    def _build(self, depth: int) -> Any:
        mark, plain = self.mark, self._plain
        if self.offset + (len(plain) if isinstance(plain, str) else 0) > self._last_offset:
            raise limits.row_too_long(self._file, self._first_line)
        self.advance()
        if mark == "value":
            return plain
        if depth > limits.NESTING:
            raise limits.too_deep(self._file, self._first_line)
        items = []
        while self.mark not in "]}":
            items.append(self._build(depth + 1))
        self.advance()
        if mark == "[":
            return items
        fields = dict(zip(items[::2], items[1::2], strict=True))
        self._repeated |= 2 * len(fields) < len(items)
        return fields


def _events(symbols: Iterator[tuple[int, int, str]], file: str) -> Iterator[tuple[int, int, str, Any]]:
    found = ijson.sendable_list()
    parser = parse_value(found, multivalue=True, use_float=False)
    line, offset, depth, comma = 1, 0, 0, False
    try:
        for line, offset, symbol in symbols:
            if symbol == "," and not comma:
                comma = True
                continue
            # People leave a comma after the last item, and between rows that they copy out of an array.
            if comma and depth and symbol not in ("]", "}"):
                parser.send((offset, ","))
            comma = False
            if symbol in _SIGNS:
                parser.send((offset, symbol))
                if symbol != ":":
                    depth += _DEPTH[symbol]
                    yield line, offset, symbol, None
            else:
                # Plain values are decoded as those of JSONL are, so both give the same rows.
                parser.send((offset, '""' if symbol[0] == '"' else "null"))
                yield line, offset, "value", json_values.DECODER.decode(symbol)
            found.clear()
    except json.JSONDecodeError as error:
        raise NotJson(file, line, json_values.fault(error)) from None
    except ijson.JSONError:
        raise NotJson(file, line, "a comma, colon, bracket or quote is missing or out of place") from None
    if depth:
        raise NotJson(file, line, "the file ends too early")
    yield line, offset, "", None


def _symbols(text: IO[str], reading: Reading) -> Iterator[tuple[int, int, str]]:
    """Without comments and Markdown fences. Python's NaN and Infinity, which the lexer splits, are joined."""
    comment, word = 0, (0, 0, "")
    for line, offset, symbol in _lexed(text, reading.file):
        if symbol in ("`", "/", "#"):
            if not comment:
                reading.note(f"passed over what is not JSON, first on line {line}.")
            comment = line
        if line == comment or symbol in ("\ufeff", "\x1a"):
            continue
        is_word = symbol[0] != '"' and symbol not in _SIGNS
        if word[2] and is_word and offset == word[1] + len(word[2]) and len(word[2]) < len("-Infinity"):
            word = word[0], word[1], word[2] + symbol
            continue
        if word[2]:
            yield word
        word = line, offset, symbol if is_word else ""
        if not is_word:
            yield line, offset, symbol
    if word[2]:
        yield word


def _lexed(text: IO[str], file: str) -> Iterator[tuple[int, int, str]]:
    found = ijson.sendable_list()
    lexer = Lexer(found)
    line = last_line = 1
    waiting = 0  # characters since the last symbol
    try:
        while piece := text.readline(_PIECE):
            key = len(piece) == _PIECE and _AFTER_KEY.search(piece)
            for part in (piece[: key.end()], piece[key.end() :]) if key else (piece,):
                lexer.send(part)
            waiting, last_line = (0, line) if found else (waiting + len(piece), last_line)
            if line - last_line > limits.BLANK_LINES:
                raise limits.too_many_blanks(file, line)
            if waiting > limits.ROW_CHARACTERS:
                raise limits.row_too_long(file, line)
            yield from ((line, offset, symbol) for offset, symbol in found)
            found.clear()
            line += piece.endswith("\n")
        try:
            lexer.close()
        except ijson.JSONError:
            raise NotJson(file, last_line, "the file ends within a string") from None
        yield from ((line, offset, symbol) for offset, symbol in found if symbol)
    finally:
        with suppress(ijson.JSONError):
            lexer.close()
