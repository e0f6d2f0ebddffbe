"""JSON and JSONL as records. Numbers keep their spelling, and every row knows its line."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain, islice, starmap
from typing import IO, Any

import ijson
from ijson.backends.python import Lexer

from keeptune.errors import InputError
from keeptune.inputs.files import limits, streams
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.rows import Skipped

_REPEATED = object()
_PIECE = 1 << 15
_DEPTH = {"{": 1, "[": 1, "}": -1, "]": -1}
# ijson's lexer frees its buffer only when a piece ends between two tokens, as it does after a key.
_AFTER_KEY = re.compile(r'[^\\]"(?=\s*:)')

WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "train")
_KEYS_BEFORE_ROWS = 50
# The items under these keys can look like rows.
_REFUSED_KEYS = ("segments", "completions")
_ROW_KEYS = ("choices", "options", "content", "tools", "parts", "system", "conversation", *_REFUSED_KEYS)


class Number(str):
    """A JSON number as it was spelled: the answer 1.50 is not 1.5."""

    __slots__ = ()


class RepeatedKey(Exception):
    """Parsers keep the last of two equal keys, which would silently lose the first."""


REPEATED_KEY = "a key occurs twice in one JSON object; keep one of the two"


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise RepeatedKey
    return fields


# Python and pandas write NaN for a missing value. Raw tabs and line ends in a string are unambiguous.
_DECODER = json.JSONDecoder(
    parse_float=Number,
    parse_int=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    object_pairs_hook=_unique_keys,
    strict=False,
)


def parse(text: str) -> Any:
    """Raises `json.JSONDecodeError`, `RepeatedKey` or `limits.TooDeep`."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise limits.TooDeep from None
    _check_depth(value, text)
    return value


def _check_depth(value: Any, text: str) -> None:
    """Counting the brackets in the text avoids walking the value of nearly every row."""
    if text.count("[") + text.count("{") <= limits.NESTING:
        return
    level = [value]
    for _ in range(limits.NESTING + 1):
        groups = [
            item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)
        ]
        if not groups:
            return
        level = [child for group in groups for child in group]
    raise limits.TooDeep


def describe_error(error: json.JSONDecodeError) -> str:
    message = error.msg.removesuffix(" at").removesuffix(" starting")
    return message[0].lower() + message[1:]


def is_turn(value: Any) -> bool:
    """Whether this is one turn of a chat, in OpenAI's, Google's or ShareGPT's spelling."""
    return isinstance(value, dict) and (
        ("role" in value and ("content" in value or "tool_calls" in value or "parts" in value))
        or (value.get("author") in ("user", "assistant", "bot") and "content" in value)
        or ("from" in value and "value" in value)
    )


def read_lines(text: IO[str], reading: Reading) -> Records:
    """JSONL: one row a line, so only a broken line is skipped."""
    reading.format = "JSONL"
    for number, line in enumerate(streams.lines(text, reading.file), 1):
        if not (line := trim_line(line)):
            continue
        try:
            value = parse(line)
        except json.JSONDecodeError as error:
            fault = f"{describe_error(error)} at column {error.pos + 1}"
            yield reading.skip(number, f"not valid JSON ({fault}); correct or remove the line")
        except RepeatedKey:
            yield reading.skip(number, REPEATED_KEY)
        except limits.TooDeep:
            raise limits.too_deep(reading.file, number) from None
        else:
            yield as_record(value, number, reading)


def trim_line(line: str) -> str:
    """Rows copied out of an array keep their commas."""
    return line.strip().removesuffix(",")


def as_record(value: Any, line: int, reading: Reading) -> Record | Skipped:
    if isinstance(value, dict):
        return Record(line, value)
    if isinstance(value, list) and value and is_turn(value[0]):
        return Record(line, {"messages": value})
    return reading.skip(line, 'the row is not an object with named fields; write it like {"text": "..."}')


class NotJson(InputError):
    def __init__(self, file: str, line: int, fault: str) -> None:
        super().__init__(
            f"{file}, line {line}: not valid JSON ({fault}). Correct it there, or export the file again."
        )


class _Scanner:
    """Streams JSON of any size. ijson's lexer finds where each value ends, and `json` parses it.

    ijson's own values would have no line, lose a number's spelling, and stop at Python's NaN. `next` is the
    punctuation, string or word that comes next, and is empty at the end.
    """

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
        """The next whole value, or `_REPEATED` if an object in it has a key twice."""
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
            value = parse(text := "".join(parts))
        except RepeatedKey:
            value = _REPEATED
        except limits.TooDeep:
            raise limits.too_deep(self._file, first_line) from None
        except json.JSONDecodeError as error:
            if error.pos < len(text):
                raise NotJson(self._file, first_line + error.lineno - 1, describe_error(error)) from None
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


def read_document(text: IO[str], reading: Reading) -> Records:
    """An array of rows, such an array inside an object, or indented rows one after another."""
    reading.format = "JSON"
    return _Document(_Scanner(text, reading.file), reading).records()


class _Document:
    def __init__(self, scanner: _Scanner, reading: Reading) -> None:
        self._scanner, self._reading = scanner, reading
        self._rows_key: str | None = None

    def records(self) -> Records:
        scanner, in_rows, noted = self._scanner, False, False
        while scanner.next:
            line = scanner.line
            if scanner.next == "[":
                yield from starmap(self._record, self._items())
            elif scanner.next in ("\ufeff", "\x1a"):
                scanner.advance()
            elif scanner.next in "`/#":
                # A Markdown fence or a comment, as around JSON copied from a chat.
                while scanner.next and scanner.line == line:
                    scanner.advance()
                if not noted:
                    self._reading.note(f"passed over what is not JSON, first on line {line}.")
                noted = True
            elif scanner.next != "{":
                raise scanner.expected("{ or [")
            elif in_rows:
                yield self._record(line, scanner.value())
            else:
                self._rows_key = None
                fields = yield from self._object(depth=1)
                if self._rows_key is None:
                    in_rows = True
                    yield from self._unwrapped(fields, line)
                elif self._rows_key not in WRAPPER_KEYS and self._is_row(fields):
                    raise InputError(
                        f"{self._reading.file}, line {line}: both this object and the items under "
                        f"{self._rows_key!r} look like rows. Save the rows you want as a JSON array."
                    )
            scanner.take(",")

    def _items(self) -> Iterator[tuple[int, Any]]:
        """The items of the array that comes next, with their lines."""
        for _ in self._members("]"):
            yield self._scanner.line, self._scanner.value()

    def _members(self, closing: str) -> Iterator[None]:
        """Yield at each member of the array or object that comes next. A trailing comma is allowed."""
        self._scanner.advance()
        while not self._scanner.take(closing):
            yield
            if not self._scanner.take(",") and self._scanner.next != closing:
                raise self._scanner.expected(f"',' or '{closing}'")

    def _record(self, line: int, value: Any) -> Record | Skipped:
        if value is _REPEATED:
            return self._reading.skip(line, REPEATED_KEY)
        return as_record(value, line, self._reading)

    def _object(self, depth: int) -> Generator[Record | Skipped, None, Any]:
        """Yield the rows that the object wraps, as they are read, and return its other fields."""
        scanner = self._scanner
        start, first_line, repeated = scanner.offset, scanner.line, False

        def held(value: Any) -> Any:
            nonlocal repeated
            repeated |= value is _REPEATED
            if scanner.offset - start > limits.ROW_CHARACTERS:
                raise limits.row_too_long(self._reading.file, first_line)
            return value

        if depth > limits.NESTING:
            raise limits.too_deep(self._reading.file, first_line)
        fields: dict[str, Any] = {}
        for _ in self._members("}"):
            key = scanner.value() if scanner.next.startswith('"') else None
            if key is None or not scanner.take(":"):
                raise scanner.expected("a name in double quotes, and ':'")
            before, had_rows = scanner.offset, self._rows_key is not None
            value: Any = None
            if scanner.next == "[" and self._may_wrap(key, fields):
                items = self._items()
                first = list(islice(items, 1))
                if first and self._starts_rows(key, *first[0]):
                    yield from starmap(self._record, chain(first, items))
                else:
                    value = [held(item) for _, item in chain(first, items)]
            elif scanner.next == "{" and self._may_wrap(key, fields):
                value = yield from self._object(depth + 1)
            else:
                value = scanner.value()
            if self._rows_key is not None and not had_rows:
                start += scanner.offset - before
            else:
                repeated |= key in fields
                fields[key] = held(value)
        return _REPEATED if repeated else fields

    def _may_wrap(self, key: str, earlier: dict[str, Any]) -> bool:
        if key in WRAPPER_KEYS:
            return True
        return key not in _ROW_KEYS and len(earlier) < _KEYS_BEFORE_ROWS and not self._is_row(earlier)

    def _starts_rows(self, key: str, line: int, first: Any) -> bool:
        """Whether the array under this key, with this first item, holds the rows."""
        named_like_rows = key in WRAPPER_KEYS and isinstance(first, dict) and self._rows_key is None
        if not (named_like_rows or self._is_row(first)):
            return False
        if self._rows_key is not None:
            raise InputError(
                f"{self._reading.file}, line {line}: there are two lists of rows, "
                f"{self._rows_key!r} and {key!r}. Save the one you want as a file of its own."
            )
        self._rows_key = key
        if (detail := f"rows under {key!r}") not in self._reading.details:
            self._reading.details.append(detail)
        return True

    def _is_row(self, value: Any) -> bool:
        if not isinstance(value, dict) or is_turn(value) or len(value) > limits.COLUMNS:
            return False
        return self._reading.columns.roles_filled(value) > 0

    def _unwrapped(self, fields: Any, line: int) -> Records:
        """An object that held no list of known rows: one row, or a table in one of pandas' layouts."""
        rows = None if fields is _REPEATED else self._table(fields)
        if rows is None:
            yield self._record(line, fields)
        else:
            yield from (self._record(position, row) for position, row in enumerate(rows, 1))

    def _table(self, fields: dict[str, Any]) -> list[Any] | None:
        values = list(fields.values())
        if values and all(isinstance(value, dict) for value in values):
            if not self._is_row(fields):
                return values
            keys = dict.fromkeys(key for column in values for key in column)
            if all(key.isdecimal() for key in keys):
                return [{name: column.get(key) for name, column in fields.items()} for key in keys]
        lists = {key: value for key, value in fields.items() if isinstance(value, list) and value}
        if not self._is_row(fields):
            held = (value for key, value in lists.items() if key not in _REFUSED_KEYS)
            tables = [one for one in held if isinstance(one[0], dict) and not is_turn(one[0])]
            return tables[0] if len(tables) == 1 else None
        is_columns = len(lists) == len(values) and len({len(column) for column in values}) == 1
        if is_columns and not any(isinstance(column[0], dict) for column in values):
            return [dict(zip(fields, row, strict=True)) for row in zip(*values, strict=True)]
        return None
