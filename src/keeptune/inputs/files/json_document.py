"""JSON that spans lines: an array of rows, one wrapped in an object, or indented rows one after another."""

from collections.abc import Generator
from typing import IO, Any

from keeptune.errors import InputError
from keeptune.inputs.files import json_lines, json_values, limits
from keeptune.inputs.files.json_scanner import REPEATED, Scanner
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.rows import Skipped

WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "train")
_KEYS_BEFORE_ROWS = 50
# Their items can look like rows.
_ROW_KEYS = ("choices", "options", "content", "tools", "parts", "system", "conversation")


def read(text: IO[str], reading: Reading) -> Records:
    reading.format = "JSON"
    return _Document(Scanner(text, reading.file), reading).records()


class _Document:
    def __init__(self, scanner: Scanner, reading: Reading) -> None:
        self._scanner, self._reading = scanner, reading
        self._rows_key: str | None = None

    def records(self) -> Records:
        scanner = self._scanner
        in_rows = noted = False
        while mark := scanner.peek():
            line = scanner.line
            if mark == "[":
                yield from self._array_rows()
            elif mark in "`/#":
                # A Markdown fence or a comment, as around JSON copied from a chat.
                scanner.skip_line()
                if not noted:
                    self._reading.note(f"passed over what is not JSON, first on line {line}.")
                noted = True
            elif mark != "{":
                raise scanner.invalid("expecting { or [")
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

    def _array_rows(self) -> Records:
        scanner = self._scanner
        scanner.take("[")
        while not scanner.take("]"):
            yield self._record(scanner.line, scanner.value())
            if not scanner.take(",") and scanner.peek() != "]":
                raise scanner.invalid("expecting ',' or ']'")

    def _record(self, line: int, value: Any) -> Record | Skipped:
        if value is REPEATED:
            return self._reading.skip(line, json_values.REPEATED_KEY)
        return json_lines.record(value, line, self._reading)

    def _object(self, depth: int) -> Generator[Record | Skipped, None, Any]:
        """Yield the rows that the object wraps, as they come, and return the rest of it."""
        scanner, start = self._scanner, self._scanner.offset
        first_line = scanner.line
        if depth > limits.NESTING:
            raise limits.too_deep(self._reading.file, first_line)
        fields: dict[str, Any] = {}
        repeated = False
        scanner.take("{")
        while not scanner.take("}"):
            if scanner.peek() != '"':
                raise scanner.invalid("expecting a name in double quotes")
            key = scanner.value()
            if not scanner.take(":"):
                raise scanner.invalid("expecting ':'")
            before, had_rows = scanner.offset, self._rows_key is not None
            mark, value = scanner.peek(), None
            if mark == "[" and self._may_wrap(key, fields) and self._starts_rows(key):
                yield from self._array_rows()
            elif mark == "{" and self._may_wrap(key, fields):
                value = yield from self._object(depth + 1)
            else:
                value = scanner.value()
            if self._rows_key is not None and not had_rows:
                start += scanner.offset - before
            else:
                repeated |= key in fields or value is REPEATED
                fields[key] = value
            if scanner.offset - start > limits.ROW_CHARACTERS:
                raise limits.row_too_long(self._reading.file, first_line)
            if not scanner.take(",") and scanner.peek() != "}":
                raise scanner.invalid("expecting ',' or '}'")
        return REPEATED if repeated else fields

    def _may_wrap(self, key: str, earlier: dict[str, Any]) -> bool:
        if key in WRAPPER_KEYS:
            return True
        return key not in _ROW_KEYS and len(earlier) < _KEYS_BEFORE_ROWS and not self._is_row(earlier)

    def _starts_rows(self, key: str) -> bool:
        """Whether the array that comes next, under this key, holds the rows."""
        first = self._scanner.first_item()
        named_like_rows = key in WRAPPER_KEYS and isinstance(first, dict) and self._rows_key is None
        if not (named_like_rows or self._is_row(first)):
            return False
        if self._rows_key is not None:
            raise InputError(
                f"{self._reading.file}, line {self._scanner.line}: there are two lists of rows, "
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
        lists = [value for value in values if isinstance(value, list) and value]
        if not self._is_row(fields):
            tables = [value for value in lists if isinstance(value[0], dict)]
            return tables[0] if len(tables) == 1 else None
        is_columns = len(lists) == len(values) and len({len(column) for column in lists}) == 1
        if is_columns and not any(isinstance(column[0], dict) for column in lists):
            return [dict(zip(fields, row, strict=True)) for row in zip(*lists, strict=True)]
        return None
