"""JSON of any size, a value at a time. ijson's lexer finds where each ends, and `json` parses it.

ijson's own values would have no line, lose a number's spelling, and stop at Python's NaN.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import ijson
from ijson.backends.python import Lexer

from keeptune.errors import InputError
from keeptune.inputs.files import json_values, limits

REPEATED = object()
_PIECE = 1 << 15
_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}
# The lexer lets go of its text only when a piece ends between two symbols, as it does after a key.
_AFTER_KEY = re.compile(r'[^\\]"(?=\s*:)')


class NotJson(InputError):
    def __init__(self, file: str, line: int, fault: str) -> None:
        super().__init__(
            f"{file}, line {line}: not valid JSON ({fault}). Correct it there, or export the file again."
        )


class Symbols:
    """`next` is the sign, string or word that comes next, and is empty at the end."""

    def __init__(self, text: IO[str], file: str) -> None:
        self._file, self._rest = file, _lexed(text, file)
        self.line, self.offset, self.next = 1, 0, ""
        self.advance()

    def advance(self) -> None:
        self.line, self.offset, self.next = next(self._rest, (self.line, self.offset, ""))

    def take(self, sign: str) -> bool:
        if found := self.next == sign:
            self.advance()
        return found

    def expected(self, what: str) -> NotJson:
        return NotJson(self._file, self.line, f"expecting {what}" if self.next else "the file ends too early")

    def value(self) -> Any:
        """The next whole value, or `REPEATED` if an object in it has a key twice."""
        first_line = line = self.line
        start = end = self.offset
        parts, depth = [], 0
        while (
            (symbol := self.next) and (depth or symbol not in ",:]}") and end - start <= limits.ROW_CHARACTERS
        ):
            parts.append(symbol if self.offset == end else ("\n" * (self.line - line) or " ") + symbol)
            line, end, depth = self.line, self.offset + len(symbol), depth + _DEPTH.get(symbol, 0)
            self.advance()
            if not depth and symbol in "]}":
                break
        try:
            value = json_values.parse(text := "".join(parts))
        except json_values.RepeatedKey:
            value = REPEATED
        except limits.TooDeep:
            raise limits.too_deep(self._file, first_line) from None
        except json.JSONDecodeError as error:
            if error.pos < len(text):
                raise NotJson(self._file, first_line + error.lineno - 1, json_values.fault(error)) from None
            if end - start <= limits.ROW_CHARACTERS:
                raise self.expected("a value") from None
        if end - start > limits.ROW_CHARACTERS:
            raise limits.row_too_long(self._file, first_line)
        return value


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
            for offset, symbol in found:
                yield line, offset, symbol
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
