"""`keeptune tasks run`: methods over a sequence of tasks, in several orders and under several seeds."""

import copy
import hashlib
import os
import time
from collections.abc import Mapping
from collections.abc import Sequence as Items
from functools import partial
from itertools import product
from typing import Any

from pydantic import Field

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.tasks.learning import Student, new_model, row_length
from keeptune.jobs.tasks.methods.base import Joint
from keeptune.jobs.tasks.methods.lamol import Lamol
from keeptune.jobs.tasks.models.encoders import load_encoder
from keeptune.jobs.tasks.protocols import capped, in_orders, open_tasks
from keeptune.jobs.tasks.records import Matrix, Sequence, SequencesResult, TasksFolder
from keeptune.jobs.tasks.report import render_sequences
from keeptune.jobs.tasks.rows import Task, read_labelled, vet
from keeptune.jobs.tasks.settings import (
    DEFAULT_METHOD,
    DEFAULT_MODEL,
    TaskSettings,
    label_of,
    make_method,
    require_plug_ins,
    require_used,
)
from keeptune.jobs.tasks.transfer import standings
from keeptune.jobs.tasks.writing import Writer
from keeptune.models.source import ModelSource
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import read_record
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import Manifest
from keeptune.setup.run import guarded, versions
from keeptune.setup.settings import FREE_TO_CHANGE, Config, build

# These say which runs there are, so they may change when a folder is extended.
_OF_THE_RUNS = {"method", "methods", "orders", "seeds", "lr", "language_model"}
# Stored even at their defaults, so that runs made under another release's are not taken for this one's.
_OF_TRAINING = {"epochs", "batch_size", "weight_decay", "warm_heads"}
_TRAINING = 3  # see `Sequence.training`


class RunSettings(TaskSettings):
    model: str = DEFAULT_MODEL
    language_model: str = "distilbert/distilgpt2"  # LAMOL's
    method: list[str] = Field([DEFAULT_METHOD, "ctr", "chained", "separate", "naive"], min_length=1)
    tasks: list[str] = []
    orders: int = Field(1, ge=1)
    seeds: int = Field(1, ge=1)
    rows: int | None = Field(None, ge=2)
    test_rows: int | None = Field(None, ge=1)
    dev: bool = False


def run(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    method: str | Items[str] | None = None,
    tasks: Items[str] | None = None,
    orders: int | None = None,
    seeds: int | None = None,
    rows: int | None = None,
    test_rows: int | None = None,
    dev: bool | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    max_length: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    config: Config = None,
) -> SequencesResult:
    """`source` is a folder of tasks, or a protocol's name with its `data`.

    Called again on `out`, it repeats no finished run, and adds those of new methods, orders and seeds.
    """
    model = None if model is None else os.fspath(model)
    arguments = {key: value for key, value in locals().items() if key in RunSettings.model_fields}
    with guarded(), processes.together():
        settings, folder, warnings = (
            build(RunSettings, config, arguments),
            TasksFolder(out),
            progress.Warnings(),
        )
        folder.require_ours_or_empty()
        asked = [make_method(spec, settings.methods, config) for spec in settings.method]
        methods = {label_of(*one): one for one in asked}
        require_used(settings.methods, [one.name for one, _ in asked])
        require_plug_ins(settings.width, asked)
        course = _course(source, data, settings, warnings)
        courses = in_orders(course, settings.orders)
        encoder, tokenizer = load_encoder(settings.model)
        length = row_length(settings.max_length, encoder, tokenizer)
        for task in course:
            vet(task, tokenizer, length, warnings)
        writer = ModelSource(settings.language_model) if Lamol.name in methods else None
        manifest = Manifest(
            command="tasks run",
            requested=settings.model_dump(
                mode="json", exclude=FREE_TO_CHANGE | _OF_THE_RUNS, exclude_defaults=True
            )
            | settings.model_dump(include=_OF_TRAINING)
            | {"max_length": length},
            settings=settings.model_dump(mode="json"),
            inputs={"set of tasks": _digest(course), "model": ModelSource(encoder).digest},
            versions=versions(),
        )
        paths = Paths(
            [source, data, settings.model, settings.language_model, *named_in(settings.model_dump())]
        )
        with folder.claimed(paths.manifest_for(folder, manifest)):
            earlier = folder.read(SequencesResult).runs if folder.finished else []
            runs = [one for one in earlier if one.method not in methods]
            if dated := sorted({one.method for one in runs if one.training != _TRAINING}):
                warnings.add(
                    f"The runs of {', '.join(dated)} are from another release, which trained otherwise. "
                    "To compare like with like, name them with --method again."
                )
            for seed, (order, ordered), label in product(range(settings.seeds), enumerate(courses), methods):
                chosen, mode = methods[label]
                own = settings.model_copy(update={"seed": settings.seed + seed})
                identity = [label, chosen.settings, own.lr, own.seed, order, _TRAINING]
                stored = (
                    folder.sequences
                    / f"{_digest([identity, isinstance(chosen, Lamol) and writer and writer.digest])}.json"
                )
                if not stored.exists():
                    student: Any
                    if isinstance(chosen, Lamol) and writer:
                        student = Writer(writer, chosen, length, own)
                    else:
                        student = Student(
                            new_model(copy.deepcopy(encoder), chosen, mode, own),
                            tokenizer,
                            chosen,
                            length,
                            own,
                        )
                    about = {"method": label, "encoder": mode, "order": order, "seed": own.seed}
                    stored.parent.mkdir(exist_ok=True)
                    write_text(
                        stored,
                        _sequence(student, ordered, isinstance(chosen, Joint), about).model_dump_json(),
                    )
                runs.append(read_record(stored, Sequence))
            result = SequencesResult(
                model=settings.model,
                source=os.fspath(source),
                sizes={task.name: (len(task.train), len(task.test)) for task in course},
                settings=settings.model_dump(include={"epochs", "batch_size", "dev"})
                | {"max_length": length},
                standings=standings(runs),
                runs=runs,
                warnings=warnings,
            )
            result = paths.out_of(result)
            folder.store(result, render_sequences(result))
            return result


def _course(source: Any, data: Any, settings: RunSettings, warnings: progress.Warnings) -> list[Task]:
    read = partial(read_labelled, columns=settings.columns, encoding=settings.encoding, warnings=warnings)
    found, usual = open_tasks(source, data, read, settings.dev)
    by_name = {task.name: task for task in found}
    for name in (name for name in settings.tasks if name not in by_name):
        raise InputError(f"{source} has no task {name!r}. It has: {', '.join(by_name)}.")
    course = [
        capped(by_name[name], settings.rows or usual, settings.test_rows)
        for name in dict.fromkeys(settings.tasks or by_name)
    ]
    for task in (task for task in course if not task.test):
        raise InputError(f"The task {task.name} has too few rows to hold any out. Give it a dev file.")
    return course


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _sequence(student: Any, course: list[Task], together: bool, about: dict[str, Any]) -> Sequence:
    started, names = time.monotonic(), [task.name for task in course]
    accuracy: Matrix = [[None] * len(course) for _ in course]
    macro_f1, draws_on = copy.deepcopy(accuracy), copy.deepcopy(accuracy)
    for stage in [len(course) - 1] if together else range(len(course)):
        progress.note(
            f"{about['method']}, order {about['order'] + 1}, seed {about['seed']}: "
            + ("all tasks" if together else f"task {stage + 1} of {len(course)}, {names[stage]}")
        )
        record = student.learn(course if together else course[stage : stage + 1])
        for place, task in enumerate(course[: stage + 1]):
            score = student.score(task)
            accuracy[stage][place], macro_f1[stage][place] = score.accuracy, score.macro_f1
            draws_on[stage][place] = record.draws_on.get(task.name)
    return Sequence(
        **about,
        lr=student.lr,
        training=_TRAINING,
        tasks=names,
        accuracy=accuracy,
        macro_f1=macro_f1,
        draws_on=draws_on if student.reliance else [],
        reliance=student.reliance,
        free=record.free,
        seconds=time.monotonic() - started,
    )
