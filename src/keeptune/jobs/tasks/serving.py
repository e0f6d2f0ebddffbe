"""Serving any task of a task model."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Source
from keeptune.inputs.rows import Labelled, Row
from keeptune.jobs.tasks.records import TaskRecord, TasksFolder
from keeptune.jobs.tasks.rows import rows_to_classify
from keeptune.jobs.tasks.settings import TaskSettings
from keeptune.jobs.tasks.storage import open_student
from keeptune.runs.records import Record
from keeptune.setup.run import guarded
from keeptune.setup.settings import build

_BATCH_SIZE = 64


class Prediction(Record):
    """A row that cannot be read has an `error` and no label, so that there is one of these for every row."""

    label: str | None
    probabilities: dict[str, float]
    line: int | None = None
    error: str | None = None


class TaskClassifier:
    """A row's answer does not depend on the others, beyond rounding. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str], *, device: str | None = None) -> None:
        self._folder, self._lock = TasksFolder(folder), threading.Lock()
        with guarded():
            # In bf16, rounding would depend on the batch enough to change a label now and then.
            settings = build(TaskSettings, None, {"device": device, "precision": "fp32"})
            self._student, _, stored = open_student(self._folder, settings)
        self._tasks = {task.name: task for task in stored.tasks}

    @property
    def tasks(self) -> dict[str, list[str]]:
        """Each one's labels."""
        return {name: list(task.labels) for name, task in self._tasks.items()}

    def predict(
        self, task: str, texts: Sequence[str | tuple[str, str]], batch_size: int = _BATCH_SIZE
    ) -> list[Prediction]:
        """Each of `texts` is a text, or a pair of them."""
        if isinstance(texts, str):
            raise InputError("predict takes a list of texts. Put this one in a list.")
        labels = self._task(task, batch_size).labels
        rows = [_row(text, place) for place, text in enumerate(texts)]
        predictions = []
        for first in range(0, len(rows), batch_size):
            with self._lock:
                logits = self._student.logits(task, rows[first : first + batch_size])
            for shares in logits.softmax(-1):
                probabilities = dict(zip(labels, shares.tolist(), strict=True))
                predictions.append(
                    Prediction(label=labels[int(shares.argmax())], probabilities=probabilities)
                )
        return predictions

    def _task(self, name: str, batch_size: int) -> TaskRecord:
        if name not in self._tasks:
            raise InputError(f"{self._folder.path} has no task {name!r}. It has: {', '.join(self._tasks)}.")
        if batch_size < 1:
            raise InputError(f"--batch-size cannot be {batch_size}. Give 1 or more.")
        return self._tasks[name]


def _row(given: object, place: int) -> Labelled:
    match given:
        case str(text):
            return Labelled(text, "")
        case (str(text), str(pair)):
            return Labelled(text, "", pair or None)
    raise InputError(f"texts[{place}] is {given!r:.60}. Give a text, or a tuple of two texts.")


def predict(
    folder: str | os.PathLike[str],
    name: str,
    file: Source,
    *,
    batch_size: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> Iterator[Prediction]:
    """One prediction for each row of `file`, as they are made."""
    size = _BATCH_SIZE if batch_size is None else batch_size
    reader = rows_to_classify(file, columns or {}, encoding)
    rows, classifier = iter(reader), TaskClassifier(folder)
    paired, warned = classifier._task(name, size).pairs, False
    while group := list(islice(rows, size)):
        read = [row.content for row in group if isinstance(row, Row) and isinstance(row.content, Labelled)]
        if not warned and read and any(row.pair for row in read) != paired:
            progress.warn(
                f"{name} was trained on {'pairs of' if paired else 'single'} texts, and these rows are not."
            )
            warned = True
        answers = iter(
            classifier.predict(name, [(row.text, row.pair) if row.pair else row.text for row in read], size)
        )
        for row in group:
            if isinstance(row, Row):
                yield next(answers).model_copy(update={"line": row.line})
            else:
                progress.warn(f"{row.file}, line {row.line}: {row.reason}.")
                yield Prediction(label=None, probabilities={}, line=row.line, error=row.reason)
    for note in reader.notes:
        progress.warn(note)
