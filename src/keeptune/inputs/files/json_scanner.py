"""Steps through JSON text of any size, a value at a time.

Streaming parsers such as ijson give neither line numbers nor the spelling of numbers, so the
standard decoder is run over a moving window instead.
"""

import json
import re
from typing import IO, Any

from keeptune.errors import InputError
from keeptune.inputs.files import json_values, limits, streams

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_LENIENT = json.JSONDecoder(parse_int=str, strict=False)
_LONGEST_TOKEN = 32  # A number or escape that the window's edge cuts must be retried, not believed.
REPEATED = object()


class Scanner:
    def __init__(self, text: IO[str], file: str) -> None:
        self.line = 1
        self._text, self._file = text, file
        self._window, self._position = "", 0
        self._dropped = 0
        self._pin: int | None = None  # An offset to come back to, which the window must keep.
        self._ended = False

    @property
    def offset(self) -> int:
        """Characters passed so far."""
        return self._dropped + self._position

    def peek(self) -> str:
        """The next character that is not space; empty at the end of the file."""
        first_line = self.line
        while True:
            space = _SPACE.match(self._window, self._position)
            assert space
            self._advance(space.end())
            if self.line - first_line > limits.BLANK_LINES:
                raise limits.too_many_blanks(self._file, self.line)
            if self._position < len(self._window) or self._ended:
                return self._window[self._position : self._position + 1]
            self._read_more()

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._position += found
        return found

    def first_item(self) -> Any:
        """The first value of the array that comes next, or None, without moving on."""
        line, self._pin = self.line, self.offset
        self.take("[")
        item = None if self.peek() == "]" else self.value()
        self.line, self._position, self._pin = line, self._pin - self._dropped, None
        return item

    def skip_line(self) -> None:
        while (end := self._window.find("\n", self._position)) < 0 and not self._ended:
            if len(self._window) - self._position > limits.ROW_CHARACTERS:
                raise limits.row_too_long(self._file, self.line)
            self._read_more()
        self._advance(len(self._window) if end < 0 else end)

    def value(self) -> Any:
        """The next whole value, or `REPEATED` if an object in it has a key twice."""
        self.peek()
        while True:
            full = self._ended or len(self._window) - self._position > limits.ROW_CHARACTERS
            try:
                value, end = self._decode()
                if full or end < len(self._window) - _LONGEST_TOKEN:
                    break
            except json.JSONDecodeError as error:
                at_edge = error.pos > len(self._window) - _LONGEST_TOKEN or error.msg.startswith("Unterm")
                if self._ended or not at_edge:
                    self._advance(error.pos)
                    raise self.invalid(json_values.fault(error)) from None
                if full:
                    raise limits.row_too_long(self._file, self.line) from None
            except (RecursionError, limits.TooDeep):
                raise limits.too_deep(self._file, self.line) from None
            self._read_more()
        if end - self._position > limits.ROW_CHARACTERS:
            raise limits.row_too_long(self._file, self.line)
        self._advance(end)
        return value

    def invalid(self, fault: str) -> InputError:
        if not self.peek():
            fault = "the file ends too early"
        return InputError(
            f"{self._file}, line {self.line}: not valid JSON ({fault}). Correct it there, or export the "
            "file again."
        )

    def _decode(self) -> tuple[Any, int]:
        if len(self._window) - self._position > 2 * streams.CHUNK:
            # A long value is tried many times, so the quicker decoder goes first.
            _, end = _LENIENT.raw_decode(self._window, self._position)
            if end - self._position > limits.ROW_CHARACTERS:
                raise limits.row_too_long(self._file, self.line)
        try:
            value, end = json_values.DECODER.raw_decode(self._window, self._position)
        except json_values.RepeatedKey:
            return REPEATED, _LENIENT.raw_decode(self._window, self._position)[1]
        json_values.check_depth(value, self._window[self._position : end])
        return value, end

    def _advance(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> None:
        # Doubling keeps the retries on one long value linear in its size.
        drop = self._position if self._pin is None else self._pin - self._dropped
        kept = self._window[drop:]
        if len(kept) > 2 * limits.ROW_CHARACTERS + streams.CHUNK:
            raise limits.row_too_long(self._file, self.line)
        self._dropped += drop
        more = self._text.read(max(streams.CHUNK, len(kept)))
        self._window, self._position, self._ended = kept + more, self._position - drop, not more
