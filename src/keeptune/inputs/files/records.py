"""What every format's parser is given, and what it yields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keeptune.inputs.rows import Skipped


class Record(NamedTuple):
    line: int
    values: Mapping[Any, Any]


Records = Iterator[Record | Skipped]


@dataclass
class Reading:
    """One pass over one file. The parser fills in `format` and `notes` as it learns them."""

    file: str
    is_header: Callable[[Sequence[str]], bool]
    encoding: str | None = None
    format: str = ""
    notes: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        self.notes.append(f"{self.file}: {message}")

    def skip(self, line: int, reason: str) -> Skipped:
        return Skipped(self.file, line, reason)
