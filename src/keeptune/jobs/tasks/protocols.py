"""The tasks of a sequence: the published protocols, or a folder of the user's own."""

import math
import os
import random
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from keeptune.errors import InputError
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.rows import Task, set_aside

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
_DEV_SHARE, _MOST_DEV_ROWS = 0.1, 200


def open_tasks(
    source: str | os.PathLike[str], data: str | os.PathLike[str] | None, read: Read, dev: bool
) -> tuple[list[Task], int | None]:
    """With `dev`, tasks are scored on their dev rows, or else on rows held out of their training."""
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
    groups = []
    for name in names:
        root = Path(data).expanduser()
        folder = root / name if (root / name).is_dir() or len(names) > 1 else root
        groups.append(
            _of_label_pairs(folder, read, dev) if name == "20newsgroups" else _of_folders(folder, read, dev)
        )
    if len(groups) == 1:
        return groups[0], rows
    return [
        task for pair in zip(*(group[:_OF_EACH_IN_MIXED] for group in groups), strict=False) for task in pair
    ], rows


def capped(task: Task, train: int | None, test: int | None) -> Task:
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
    parts = (
        sorted(one for one in folder.iterdir() if one.is_dir() and one.name[0] != ".")
        if folder.is_dir()
        else []
    )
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
        tasks.append(Task(" / ".join(pair), *(set_aside(own[0], _DEV_SHARE, _MOST_DEV_ROWS) if dev else own)))
    return tasks


def _splits(folder: Path, read: Read, dev: bool) -> tuple[list[Labelled], list[Labelled]]:
    train = read(_file(folder, "train"))
    if dev and not any(folder.glob("dev.*")):
        return set_aside(train, _DEV_SHARE, _MOST_DEV_ROWS)
    return train, read(_file(folder, "dev" if dev else "test"))


def _file(folder: Path, split: str) -> Path:
    found = sorted(folder.glob(f"{split}.*"))
    if len(found) != 1:
        raise InputError(
            f"{folder} needs one file named {split}, such as {split}.jsonl, and has {len(found)}."
        )
    return found[0]
