"""What every format's parser is given, and what it yields."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from keeptune.errors import InputError
from keeptune.inputs.rows import Skipped


class Record(NamedTuple):
    line: int
    values: Mapping[Any, Any]


Records = Iterator[Record | Skipped]


@dataclass(frozen=True)
class Unusable:
    """A cell with no usable value. Its row is skipped only if its column is used."""

    reason: str


class Unreadable(InputError):
    """A file that gives no text, such as a scan. In a folder of documents, only that file is skipped."""

    def __init__(self, file: str, what: str) -> None:
        super().__init__(f"{file} is {what}.")
        self.reason = f"the file is {what}"


class ColumnJudge(Protocol):
    """Lets a parser tell a header from a title, and rows from their wrapper, without knowing the forms."""

    def roles_filled(self, names: Iterable[Any]) -> int:
        """How many of these columns would be used; 0 if they are no form."""

    def clash(self, names: Iterable[Any]) -> list[str]:
        """Names that differ at most in case and spacing, and would be used."""


@dataclass
class Reading:
    """One pass over one file. The parser fills in the format, its details and notes as it learns them."""

    file: str
    columns: ColumnJudge
    format: str = ""
    details: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        self.notes.append(f"{self.file}: {message}")

    def skip(self, line: int, reason: str) -> Skipped:
        return Skipped(self.file, line, reason)

    def describe(self) -> str:
        return f"{self.format} ({', '.join(self.details)})" if self.details else self.format
