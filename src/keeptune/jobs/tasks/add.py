"""`keeptune tasks add`: one more task, from one file."""

import os
from collections.abc import Mapping
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Source
from keeptune.jobs.tasks import storage
from keeptune.jobs.tasks.learning import Student, new_model, row_length
from keeptune.jobs.tasks.methods.base import Joint, TaskMethod
from keeptune.jobs.tasks.models.encoders import load_encoder
from keeptune.jobs.tasks.records import TasksFolder, TasksResult
from keeptune.jobs.tasks.report import render_tasks
from keeptune.jobs.tasks.rows import Task, read_labelled, set_aside, vet
from keeptune.jobs.tasks.settings import (
    DEFAULT_METHOD,
    DEFAULT_MODEL,
    TaskSettings,
    label_of,
    make_method,
    require_plug_ins,
    require_used,
)
from keeptune.runs.paths import Paths, short_name
from keeptune.runs.records import Manifest
from keeptune.setup.run import guarded, versions
from keeptune.setup.settings import Config, build

_HELD_OUT, _MOST_HELD_OUT = 0.1, 500


class AddSettings(TaskSettings):
    model: str | None = None
    method: list[str] | None = None


def add(
    folder: str | os.PathLike[str],
    name: str,
    file: Source,
    *,
    model: str | os.PathLike[str] | None = None,
    method: str | None = None,
    eval: Source | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    max_length: int | None = None,
    seed: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    config: Config = None,
) -> TasksResult:
    """Teach the task model in `folder` the task `name`. The first makes the folder, and fixes its method.

    It is scored on `eval`, or else on a tenth of the rows. If anything fails, the model stays as it was.
    """
    model = None if model is None else os.fspath(model)
    arguments = {key: value for key, value in locals().items() if key in AddSettings.model_fields}
    with guarded(), processes.together():
        settings, home, warnings = (
            build(AddSettings, config, arguments),
            TasksFolder(folder),
            progress.Warnings(),
        )
        if not name.strip():
            raise InputError("A task needs a name.")
        if settings.method is not None and len(settings.method) != 1:
            raise InputError("A task model has one method. Give one.")
        home.require_ours_or_empty()
        rows = read_labelled(file, settings.columns, settings.encoding, warnings)
        if eval is None:
            task = Task(name, *set_aside(rows, _HELD_OUT, _MOST_HELD_OUT))
        else:
            task = Task(name, rows, read_labelled(eval, settings.columns, settings.encoding, warnings))
        if not task.test:
            warnings.add(
                f"{name} has too few rows to hold any out, so it is not scored. --eval takes others."
            )
        with home.claimed(
            Manifest(command="tasks add", requested={}, settings={}, inputs={}, versions=versions())
        ):
            if home.weights.exists():
                student, tokenizer, result = storage.open_student(home, settings)
                first_width = int(student.memory.get("width", result.design.width))  # before any growth
                _require_fit(result, first_width, name, settings, config, home)
                vet(task, tokenizer, result.max_length, warnings)
            else:
                student, tokenizer, result = _first(settings, config)
                vet(task, tokenizer, result.max_length, warnings)
                storage.save_encoder(home, student.model.body.encoder, tokenizer)
            progress.note(
                f"Learning {name}: {len(task.train):,} rows of {len(task.labels)} labels, by {result.method}."
            )
            record = student.learn([task])
            record = record.model_copy(update={"score": student.score(task) if task.test else None})
            said = Paths([file, eval]).shortened(warnings)
            now = {"design": student.model.design, "reliance": student.reliance, "warnings": said}
            result = result.model_copy(update=now | {"tasks": [*result.tasks, record]})
            page = render_tasks(result)
            storage.save_student(home, student, result)
            home.store(result, page)
            return result


def _first(settings: AddSettings, config: Config) -> tuple[Student, Any, TasksResult]:
    spec, *_ = settings.method or settings.methods or [DEFAULT_METHOD]  # a table of settings names it too
    method, mode = make_method(spec, settings.methods, config)
    if not isinstance(method, TaskMethod) or isinstance(method, Joint):
        raise InputError(
            f"{method.name} is a baseline for `keeptune tasks run` only. Choose another --method."
        )
    require_used(settings.methods, [method.name])
    require_plug_ins(settings.width, [(method, mode)])
    name = settings.model or DEFAULT_MODEL
    encoder, tokenizer = load_encoder(name)
    length, model = (
        row_length(settings.max_length, encoder, tokenizer),
        new_model(encoder, method, mode, settings),
    )
    result = TasksResult(
        model=short_name(name),
        method=label_of(method, mode),
        settings=method.settings.model_dump(mode="json"),
        max_length=length,
        design=model.design,
        reliance="",
        tasks=[],
    )
    return Student(model, tokenizer, method, length, settings), tokenizer, result


def _require_fit(
    stored: TasksResult, first_width: int, name: str, settings: AddSettings, config: Config, home: TasksFolder
) -> None:
    """What the first task fixed may be repeated, and not changed."""
    if name in (task.name for task in stored.tasks):
        raise InputError(f"{home.path} already has a task {name}. Give the new one another name.")
    own = stored.method.partition("@")[0]
    tables = {own: stored.settings | settings.methods.get(own, {})}
    method, mode = make_method((settings.method or [stored.method])[0], tables, config)
    pairs = {
        "--method": (label_of(method, mode), stored.method),
        "--model": (settings.model and short_name(settings.model), short_name(stored.model)),
        "--max-length": (settings.max_length, stored.max_length),
        "width": (settings.width, first_width),
        f"[methods.{own}]": (method.settings.model_dump(mode="json"), stored.settings),
    }
    for flag, (asked, fixed) in pairs.items():
        if asked not in (None, fixed):
            raise InputError(f"{home.path} was begun with {flag} {fixed}. Leave it out, or use a new folder.")
    require_used(settings.methods, [own])
