"""Storing a task model, loading it, and serving its tasks: `keeptune tasks predict`."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from keeptune import progress
from keeptune.errors import InputError, first_line
from keeptune.inputs.reader import Source
from keeptune.inputs.rows import Labelled, Row
from keeptune.jobs.tasks.data import rows_to_classify
from keeptune.jobs.tasks.methods import make_method
from keeptune.jobs.tasks.network import TaskModel, load_encoder
from keeptune.jobs.tasks.records import TaskRecord, TasksFolder, TasksResult
from keeptune.jobs.tasks.trainer import TaskSettings, TaskTrainer
from keeptune.models.modes import seeded
from keeptune.processes import on_first
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import load_tensors, record_contents, require_intact, tensors_checksum
from keeptune.runs.folder import damaged
from keeptune.runs.records import Record
from keeptune.setup.run import guarded
from keeptune.setup.settings import build

_BATCH_SIZE = 64
_MEMORY = "memory/"  # the prefix of the method's state among the stored tensors


@on_first
def save_encoder(folder: TasksFolder, encoder: Any, tokenizer: Any) -> None:
    with replacing(folder.encoder) as partial:
        encoder.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        record_contents(partial)


@on_first
def save_trainer(folder: TasksFolder, trainer: TaskTrainer, result: TasksResult) -> None:
    """One file holds all that a task changes, and is replaced whole or not at all."""
    tensors = trainer.model.stored_weights() | {_MEMORY + name: one for name, one in trainer.memory.items()}
    with replacing(folder.weights) as partial:
        contents = {name: one.detach().cpu().contiguous() for name, one in tensors.items()}
        header = result.model_dump_json()
        save_file(contents, partial, {"tasks": header, "checksum": tensors_checksum(contents, header)})


def load_trainer(folder: TasksFolder, settings: TaskSettings) -> tuple[TaskTrainer, TasksResult]:
    result = folder.tasks()
    require_intact(folder.encoder)
    encoder, tokenizer = load_encoder(str(folder.encoder))
    with seeded(0):  # the caller's random state stays as it was
        model = TaskModel(encoder, result.design)
        for task in result.tasks:
            model.add_task(task.labels)
    try:
        tensors, _ = load_tensors(folder.weights, header="tasks")
        model.load_state_dict({name: tensors[name] for name in model.stored_weights()}, strict=False)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise damaged(folder.weights, first_line(error)) from error
    method, _ = make_method(result.method, {result.method.partition("@")[0]: result.settings}, None)
    trainer = TaskTrainer(model.eval(), tokenizer, method, result.max_length, settings)
    trainer.names = [task.name for task in result.tasks]
    trainer.memory = {
        name.removeprefix(_MEMORY): one for name, one in tensors.items() if name.startswith(_MEMORY)
    }
    return trainer, result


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
            self._trainer, stored = load_trainer(self._folder, settings)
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
                logits = self._trainer.logits(task, rows[first : first + batch_size])
            for row in logits.softmax(-1):
                probabilities = dict(zip(labels, row.tolist(), strict=True))
                predictions.append(Prediction(label=labels[int(row.argmax())], probabilities=probabilities))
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
            kind, warned = "pairs of" if paired else "single", True
            progress.warn(f"{name} was trained on {kind} texts, and these rows are not.")
        texts = [(row.text, row.pair) if row.pair else row.text for row in read]
        answers = iter(classifier.predict(name, texts, size))
        for row in group:
            if isinstance(row, Row):
                yield next(answers).model_copy(update={"line": row.line})
            else:
                progress.warn(f"{row.file}, line {row.line}: {row.reason}.")
                yield Prediction(label=None, probabilities={}, line=row.line, error=row.reason)
    for note in reader.notes:
        progress.warn(note)
