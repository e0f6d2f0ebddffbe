"""Reading a file's usable rows, and computing a part of a run only once."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.rows import Row, Skipped
from keeptune.runs.atomic import remove, write_text
from keeptune.runs.folder import R, read_record
from keeptune.setup.checks import warn_of_rows


class RowSource(Protocol):
    """A `Reader`, or anything else that parses rows. It has at least one, and its notes follow a pass."""

    name: str
    notes: list[str]

    def __iter__(self) -> Iterator[Row | Skipped]: ...


def read_rows(
    source: RowSource,
    warnings: progress.Warnings,
    check: Callable[[Row], str | None] = lambda _: None,
    limit: int | None = None,
) -> Iterator[tuple[int, Row]]:
    """The first `limit` usable rows, each with its position among all rows. The others end in one warning.

    `check` returns a reason to skip a row, or raises an error. It is an error, too, if no row is usable.
    """
    skipped, usable = list[Skipped](), 0
    for position, row in enumerate(source):
        if isinstance(row, Skipped):
            skipped.append(row)
        elif reason := check(row):
            skipped.append(Skipped(row.file, row.line, reason))
        else:
            yield position, row
            usable += 1
            if usable == limit:
                break
    for note in source.notes:
        warnings.add(note)
    if not usable:
        first = skipped[0]
        raise InputError(f"{source.name} has no usable row. {first.file}, line {first.line}: {first.reason}.")
    warn_of_rows(skipped, "cannot be used", source.name, warnings)


def run_once(path: Path, kind: type[R], compute: Callable[[], R], checkpoints: Iterable[Path] = ()) -> R:
    """The record at `path`, computed and stored first if there is none. That removes its `checkpoints`."""
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_text(path, compute().model_dump_json())
        for checkpoint in checkpoints:
            remove(checkpoint)
    return read_record(path, kind)
