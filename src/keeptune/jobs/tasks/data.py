"""The tasks' data: a file's rows, a folder of tasks or a published protocol, and scoring against it."""

import math
import os
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.forms import content
from keeptune.inputs.forms.detect import FORMS, ColumnRequest, Form, Layout, fill
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.inputs.rows import Labelled, Row, text_digest
from keeptune.jobs.tasks.records import Score
from keeptune.reporting import formats
from keeptune.setup.rows import read_rows

_LABELLED = next(form for form in FORMS if form.build is content.labelled)
_TO_CLASSIFY = Form(
    lambda cells: Labelled(cells.required("text"), "", cells.optional("pair") or None),
    {"text": (*_LABELLED.required["text"], "content", "document")},
    {**_LABELLED.optional, "label": _LABELLED.required["label"]},
)
_FEWEST_ROWS_A_LABEL = 5  # for any of them to be held out

Read = Callable[[Path], list[Labelled]]

# By name: the data's folders, and the rows that a task trains on unless told otherwise.
PROTOCOLS: dict[str, tuple[tuple[str, ...], int | None]] = {
    "asc": (("asc",), None),
    "dsc-small": (("dsc",), 200),
    "dsc-full": (("dsc",), None),
    "20newsgroups": (("20newsgroups",), None),
    "mixed": (("dsc", "20newsgroups"), 200),
}
_OF_EACH_IN_MIXED = 3
_HELD_OUT_SHARE, _MOST_DEV_ROWS = 0.1, 200


@dataclass(frozen=True)
class Task:
    """`tasks run` stores a hash of its repr, so the names here stay."""

    name: str
    train: list[Labelled]
    test: list[Labelled]

    @cached_property
    def labels(self) -> list[str]:
        return sorted({row.label for row in self.train})


class _Unlabelled(ColumnRequest):
    obeys_loss_markers = False

    def layout(self, names: set[str]) -> Layout | None:
        layout = fill(_TO_CLASSIFY, names, self._mapped)
        return layout if layout and layout.required else None


def rows_to_classify(source: Source, columns: Mapping[str, str], encoding: str | None) -> Reader:
    return Reader(source, ReadOptions(columns, None, encoding), _Unlabelled(columns, None, True))


def read_labelled(
    source: Source, columns: Mapping[str, str], encoding: str | None, warnings: progress.Warnings
) -> list[Labelled]:
    reader = Reader(source, ReadOptions(columns, None, encoding))

    def check(row: Row) -> None:
        if not isinstance(row.content, Labelled):
            raise InputError(
                f"{row.file}, line {row.line}: these rows have no label ({reader.detected}). Name the "
                "columns, as in --column text=NAME --column label=NAME."
            )

    return [row.content for _, row in read_rows(reader, warnings, check) if isinstance(row.content, Labelled)]


def score_of(truth: Sequence[str], predicted: Sequence[str]) -> Score:
    """Macro-F1 is over the labels that occur in either."""
    right = Counter(label for label, guess in zip(truth, predicted, strict=True) if label == guess)
    occurrences = Counter([*truth, *predicted])
    f1 = [2 * right[label] / times for label, times in occurrences.items()]
    return Score(rows=len(truth), accuracy=right.total() / len(truth), macro_f1=fmean(f1))


def _text_key(row: Labelled) -> int:
    return text_digest(" ".join(f"{row.text} {row.pair or ''}".split()))


def hold_out(rows: Sequence[Labelled], most: int = _MOST_DEV_ROWS) -> tuple[list[Labelled], list[Labelled]]:
    """The rows to train on, and a tenth of each label's. Copies of a text stay together."""
    counts = Counter(row.label for row in rows)
    share = min(_HELD_OUT_SHARE, most / len(rows))
    room = {
        label: round(share * count) if count >= _FEWEST_ROWS_A_LABEL else 0 for label, count in counts.items()
    }
    copies, held = Counter(map(_text_key, rows)), set()
    for row in sorted(rows, key=_text_key):
        if (key := _text_key(row)) not in held and room[row.label] >= copies[key]:
            room[row.label] -= copies[key]
            held.add(key)
    return [row for row in rows if _text_key(row) not in held], [
        row for row in rows if _text_key(row) in held
    ]


def check_task(task: Task, tokenizer: Any, length: int, warnings: progress.Warnings) -> None:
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
    trained = set(map(_text_key, task.train))
    if shared := sum(_text_key(row) in trained for row in task.test):
        warnings.add(f"The task {task.name} also trains on {shared:,} of the rows that score it.")
    warn_of_cuts(task.name, token_counts(task.train, tokenizer), length, warnings)


def token_counts(rows: Sequence[Labelled], tokenizer: Any) -> list[int]:
    return [len(tokenizer(row.text, row.pair, verbose=False)["input_ids"]) for row in rows]


def warn_of_cuts(name: str, lengths: Sequence[int], most: int, warnings: progress.Warnings) -> None:
    if cut := sum(length > most for length in lengths):
        warnings.add(f"{cut:,} of the {len(lengths):,} rows of {name} will be cut to --max-length {most}.")


def open_tasks(
    source: str | os.PathLike[str], data: str | os.PathLike[str] | None, read: Read, dev: bool
) -> tuple[list[Task], int | None]:
    """The tasks, and the protocol's cap on training rows. With `dev`, they are scored on validation rows."""
    if source not in PROTOCOLS:
        if data is not None:
            raise InputError(
                f"--data is for the protocols {', '.join(PROTOCOLS)}, and {source} is none. Leave it out."
            )
        return _of_folders(Path(source).expanduser(), read, dev), None
    if data is None:
        raise InputError(
            f"{source} is read from a folder of data. Add --data FOLDER; docs/tasks.md has its layout."
        )
    names, rows = PROTOCOLS[os.fspath(source)]
    root, groups = Path(data).expanduser(), []
    for name in names:
        folder = root / name if (root / name).is_dir() or len(names) > 1 else root
        groups.append((_of_label_pairs if name == "20newsgroups" else _of_folders)(folder, read, dev))
    if len(groups) == 1:
        return groups[0], rows
    pairs = zip(*(group[:_OF_EACH_IN_MIXED] for group in groups), strict=False)
    return [task for pair in pairs for task in pair], rows


def subsample(task: Task, train: int | None, test: int | None) -> Task:
    """The same random rows for every method, order and seed."""

    def sample(rows: Sequence[Labelled], most: int | None) -> list[Labelled]:
        return random.Random(0).sample(rows, len(rows))[:most]

    return Task(task.name, sample(task.train, train), sample(task.test, test))


def in_orders(tasks: list[Task], orders: int) -> list[list[Task]]:
    """The given order, then random ones. None comes twice, which would narrow the intervals."""
    if orders > (most := math.factorial(len(tasks))):
        raise InputError(f"--orders cannot be {orders}: these tasks have only {most}. Add --seeds instead.")
    found, seeds = [list(range(len(tasks)))], count(1)
    while len(found) < orders:
        if (order := random.Random(next(seeds)).sample(found[0], len(tasks))) not in found:
            found.append(order)
    return [[tasks[place] for place in order] for order in found]


def _of_folders(folder: Path, read: Read, dev: bool) -> list[Task]:
    parts = sorted(one for one in folder.glob("[!.]*") if one.is_dir())
    if not parts:
        raise InputError(
            f"{folder} holds no tasks. Give a folder with a subfolder for each, which has its train and test "
            f"files, or one of: {', '.join(PROTOCOLS)}."
        )
    return [Task(part.name, *_splits(part, read, dev)) for part in parts]


def _of_label_pairs(folder: Path, read: Read, dev: bool) -> list[Task]:
    splits = [read(_file(folder, "train")), *([] if dev else [read(_file(folder, "test"))])]
    labels = sorted({row.label for row in splits[0]})
    random.Random(0).shuffle(labels)
    if len(labels) % 2:
        raise InputError(f"{folder} has {len(labels)} labels, which cannot be paired. It should have 20.")
    tasks = []
    for pair in zip(labels[::2], labels[1::2], strict=True):
        own = [[row for row in rows if row.label in pair] for rows in splits]
        tasks.append(Task(" / ".join(pair), *(hold_out(own[0]) if dev else own)))
    return tasks


def _splits(folder: Path, read: Read, dev: bool) -> tuple[list[Labelled], list[Labelled]]:
    train = read(_file(folder, "train"))
    if dev and not any(folder.glob("dev.*")):
        return hold_out(train)
    return train, read(_file(folder, "dev" if dev else "test"))


def _file(folder: Path, split: str) -> Path:
    found = sorted(folder.glob(f"{split}.*"))
    if len(found) != 1:
        raise InputError(
            f"{folder} needs one file named {split}, such as {split}.jsonl, and has {len(found)}."
        )
    return found[0]
