"""Reading a task's rows, with their labels or without."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.digests import text_digest
from keeptune.inputs.forms import content
from keeptune.inputs.forms.detect import FORMS, Form, Layout, fill
from keeptune.inputs.forms.request import ColumnRequest
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.inputs.rows import Labelled, Row, Skipped, nothing_to_learn
from keeptune.reporting import formats
from keeptune.setup.checks import warn_of_rows

_LABELLED = next(form for form in FORMS if form.build is content.labelled)
_TO_CLASSIFY = Form(
    lambda cells: Labelled(cells.required("text"), "", cells.optional("pair") or None),
    {"text": (*_LABELLED.required["text"], "content", "document")},
    {**_LABELLED.optional, "label": _LABELLED.required["label"]},
)
_FEWEST_ROWS_A_LABEL = 5  # to spare any


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Labelled]
    test: list[Labelled]

    @cached_property
    def labels(self) -> list[str]:
        return sorted({row.label for row in self.train})


class _Unlabelled(ColumnRequest):
    obeys_marks = False

    def layout(self, names: set[str]) -> Layout | None:
        layout = fill(_TO_CLASSIFY, names, self._mapped)
        return layout if layout and layout.required else None


def rows_to_classify(source: Source, columns: Mapping[str, str], encoding: str | None) -> Reader:
    return Reader(source, ReadOptions(columns, None, encoding), _Unlabelled(columns, None, True))


def read_labelled(
    source: Source, columns: Mapping[str, str], encoding: str | None, warnings: progress.Warnings
) -> list[Labelled]:
    reader = Reader(source, ReadOptions(columns, None, encoding))
    rows, skipped = list[Labelled](), list[Skipped]()
    for row in reader:
        if not isinstance(row, Row):
            skipped.append(row)
        elif isinstance(row.content, Labelled):
            rows.append(row.content)
        else:
            raise InputError(
                f"{row.file}, line {row.line}: these rows have no label ({reader.detected}). Name the "
                "columns, as in --column text=NAME --column label=NAME."
            )
    if not rows:
        raise nothing_to_learn(reader.name, skipped[0])
    for note in reader.notes:
        warnings.add(note)
    warn_of_rows(skipped, "cannot be used", reader.name, warnings)
    return rows


def text_key(row: Labelled) -> int:
    return text_digest(" ".join(f"{row.text} {row.pair or ''}".split()))


def set_aside(rows: Sequence[Labelled], share: float, most: int) -> tuple[list[Labelled], list[Labelled]]:
    """The rows to train on, and a share of each label's. Copies of a text stay together."""
    counts = Counter(row.label for row in rows)
    share = min(share, most / len(rows))
    room = {
        label: round(share * count) if count >= _FEWEST_ROWS_A_LABEL else 0 for label, count in counts.items()
    }
    copies, held = Counter(map(text_key, rows)), set()
    for row in sorted(rows, key=text_key):
        if (key := text_key(row)) not in held and room[row.label] >= copies[key]:
            room[row.label] -= copies[key]
            held.add(key)
    return [row for row in rows if text_key(row) not in held], [row for row in rows if text_key(row) in held]


def vet(task: Task, tokenizer: Any, length: int, warnings: progress.Warnings) -> None:
    if len(task.labels) < 2:
        raise InputError(
            f"The task {task.name} has one label only, {task.labels[0]!r}. Give rows of two or more."
        )
    if len(task.labels) > max(20, len(task.train) // 2):
        raise InputError(
            f"The task {task.name} has {len(task.labels):,} labels in {len(task.train):,} rows. Name the "
            "column of labels: --column label=NAME."
        )
    if unknown := sum(row.label not in task.labels for row in task.test):
        warnings.add(
            f"The task {task.name} lacks the label of {formats.count(unknown, 'test row')}, counted as wrong."
        )
    trained = set(map(text_key, task.train))
    if shared := sum(text_key(row) in trained for row in task.test):
        warnings.add(f"The task {task.name} also trains on {shared:,} of the rows that score it.")
    warn_of_cuts(task.name, token_counts(task.train, tokenizer), length, warnings)


def token_counts(rows: Sequence[Labelled], tokenizer: Any) -> list[int]:
    return [len(tokenizer(row.text, row.pair, verbose=False)["input_ids"]) for row in rows]


def warn_of_cuts(name: str, lengths: Sequence[int], most: int, warnings: progress.Warnings) -> None:
    if cut := sum(length > most for length in lengths):
        warnings.add(f"{cut:,} of the {len(lengths):,} rows of {name} will be cut to --max-length {most}.")
