"""JSON that spans lines: an array of rows, one wrapped in an object, or indented rows one after another."""

from collections.abc import Generator, Iterator
from itertools import chain, islice, starmap
from typing import IO, Any

from keeptune.errors import InputError
from keeptune.inputs.files import json_lines, json_values, limits
from keeptune.inputs.files.json_symbols import REPEATED, Symbols
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.rows import Skipped

WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "train")
_KEYS_BEFORE_ROWS = 50
# Their items can look like rows.
_REFUSED_KEYS = ("segments", "completions")
_ROW_KEYS = ("choices", "options", "content", "tools", "parts", "system", "conversation", *_REFUSED_KEYS)


def read(text: IO[str], reading: Reading) -> Records:
    reading.format = "JSON"
    return _Document(Symbols(text, reading.file), reading).records()


class _Document:
    def __init__(self, symbols: Symbols, reading: Reading) -> None:
        self._symbols, self._reading = symbols, reading
        self._rows_key: str | None = None

    def records(self) -> Records:
        symbols, in_rows, noted = self._symbols, False, False
        while symbols.next:
            line = symbols.line
            if symbols.next == "[":
                yield from starmap(self._record, self._items())
            elif symbols.next in ("\ufeff", "\x1a"):
                symbols.advance()
            elif symbols.next in "`/#":
                # A Markdown fence or a comment, as around JSON copied from a chat.
                while symbols.next and symbols.line == line:
                    symbols.advance()
                if not noted:
                    self._reading.note(f"passed over what is not JSON, first on line {line}.")
                noted = True
            elif symbols.next != "{":
                raise symbols.expected("{ or [")
            elif in_rows:
                yield self._record(line, symbols.value())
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
            symbols.take(",")

    def _items(self) -> Iterator[tuple[int, Any]]:
        """Those of the array that comes next, with their lines."""
        for _ in self._members("]"):
            yield self._symbols.line, self._symbols.value()

    def _members(self, closing: str) -> Iterator[None]:
        """Stop at each member of the array or object that comes next. The last may have a comma too."""
        self._symbols.advance()
        while not self._symbols.take(closing):
            yield
            if not self._symbols.take(",") and self._symbols.next != closing:
                raise self._symbols.expected(f"',' or '{closing}'")

    def _record(self, line: int, value: Any) -> Record | Skipped:
        if value is REPEATED:
            return self._reading.skip(line, json_values.REPEATED_KEY)
        return json_lines.record(value, line, self._reading)

    def _object(self, depth: int) -> Generator[Record | Skipped, None, Any]:
        """Yield the rows that the object wraps, as they come, and return the rest of it."""
        symbols = self._symbols
        start, first_line, repeated = symbols.offset, symbols.line, False

        def held(value: Any) -> Any:
            nonlocal repeated
            repeated |= value is REPEATED
            if symbols.offset - start > limits.ROW_CHARACTERS:
                raise limits.row_too_long(self._reading.file, first_line)
            return value

        if depth > limits.NESTING:
            raise limits.too_deep(self._reading.file, first_line)
        fields: dict[str, Any] = {}
        for _ in self._members("}"):
            key = symbols.value() if symbols.next.startswith('"') else None
            if key is None or not symbols.take(":"):
                raise symbols.expected("a name in double quotes, and ':'")
            before, had_rows = symbols.offset, self._rows_key is not None
            value: Any = None
            if symbols.next == "[" and self._may_wrap(key, fields):
                items = self._items()
                first = list(islice(items, 1))
                if first and self._starts_rows(key, *first[0]):
                    yield from starmap(self._record, chain(first, items))
                else:
                    value = [held(item) for _, item in chain(first, items)]
            elif symbols.next == "{" and self._may_wrap(key, fields):
                value = yield from self._object(depth + 1)
            else:
                value = symbols.value()
            if self._rows_key is not None and not had_rows:
                start += symbols.offset - before
            else:
                repeated |= key in fields
                fields[key] = held(value)
        return REPEATED if repeated else fields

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
        if not isinstance(value, dict) or json_values.is_turn(value) or len(value) > limits.COLUMNS:
            return False
        return self._reading.columns.roles_filled(value) > 0

    def _unwrapped(self, fields: Any, line: int) -> Records:
        """An object that held no list of known rows: one row, or a table in one of pandas' layouts."""
        rows = None if fields is REPEATED else self._table(fields)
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
            tables = [one for one in held if isinstance(one[0], dict) and not json_values.is_turn(one[0])]
            return tables[0] if len(tables) == 1 else None
        is_columns = len(lists) == len(values) and len({len(column) for column in values}) == 1
        if is_columns and not any(isinstance(column[0], dict) for column in values):
            return [dict(zip(fields, row, strict=True)) for row in zip(*values, strict=True)]
        return None
