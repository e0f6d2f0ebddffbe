"""`keeptune tasks run`: methods over a sequence of tasks, in several orders and under several seeds."""

import copy
import hashlib
import os
import time
from collections.abc import Mapping
from collections.abc import Sequence as Items
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import Field

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.jobs.tasks.data import Task, check_task, in_orders, open_tasks, read_labelled, subsample
from keeptune.jobs.tasks.methods import make_method, method_label
from keeptune.jobs.tasks.methods.base import Joint
from keeptune.jobs.tasks.methods.rehearsal import Lamol
from keeptune.jobs.tasks.network import load_encoder, row_length
from keeptune.jobs.tasks.records import Figures, Matrix, Sequence, SequencesResult, Standing, TasksFolder
from keeptune.jobs.tasks.report import render_sequences
from keeptune.jobs.tasks.trainer import DEFAULT_MODEL, LamolTrainer, TaskSettings, TaskTrainer, new_model
from keeptune.measure.statistics import mean_estimate
from keeptune.models.source import ModelSource
from keeptune.runs.folder import read_record
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import Estimate
from keeptune.setup.run import guarded, open_run, run_once
from keeptune.setup.settings import FREE_TO_CHANGE, Config, build

# These say which runs there are, so they may change when a folder is extended.
_RUN_SETTINGS = {"method", "methods", "orders", "seeds", "lr", "language_model"}
# Stored even at their defaults, so that runs made under another release's are not taken for this one's.
_ALWAYS_STORED = {"epochs", "batch_size", "weight_decay", "warm_heads"}


class RunSettings(TaskSettings):
    model: str = DEFAULT_MODEL
    language_model: str = "distilbert/distilgpt2"  # LAMOL's
    method: list[str] = Field(["merged", "ctr", "chained", "separate", "naive"], min_length=1)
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
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = build(RunSettings, config, arguments)
        folder, warnings = TasksFolder(out), progress.Warnings()
        folder.require_ours_or_empty()
        tables = _method_tables(settings, folder)
        asked = [make_method(spec, tables, config) for spec in settings.method]
        settings.require_used(asked)
        methods = {method_label(*one): one for one in asked}
        given = _open_tasks(source, data, settings, warnings)
        orderings = in_orders(given, settings.orders)
        encoder, tokenizer = load_encoder(settings.model)
        length = row_length(settings.max_length, encoder, tokenizer)
        for task in given:
            check_task(task, tokenizer, length, warnings)
        lm = ModelSource(settings.language_model) if Lamol.name in methods else None

        def sequence(seed: int, order: int, label: str) -> Sequence:
            (chosen, mode), own = methods[label], settings.model_copy(update={"seed": seed})
            own_lm = lm if isinstance(chosen, Lamol) else None

            def train() -> Sequence:
                trainer: TaskTrainer | LamolTrainer
                if own_lm:
                    trainer = LamolTrainer(own_lm, chosen, length, own)
                else:
                    network = new_model(copy.deepcopy(encoder), chosen, mode, own)
                    trainer = TaskTrainer(network, tokenizer, chosen, length, own)
                about = {"method": label, "encoder": mode, "order": order, "seed": seed}
                about["training"] = chosen.version
                return _train_in_turn(trainer, orderings[order], isinstance(chosen, Joint), about)

            identity = [label, chosen.settings, own.lr, seed, order, chosen.version]
            key = _digest([identity, own_lm.digest if own_lm else False])
            return run_once(folder.sequences / f"{key}.json", Sequence, train)

        resolved = settings.model_dump(mode="json")
        requested = settings.model_dump(
            mode="json", exclude=FREE_TO_CHANGE | _RUN_SETTINGS, exclude_defaults=True
        )
        requested |= settings.model_dump(include=_ALWAYS_STORED) | {"max_length": length}
        inputs = {"set of tasks": _digest(given), "model": ModelSource(encoder).digest}
        paths = Paths([source, data, settings.model, settings.language_model, *named_in(resolved)])
        with open_run(folder, "tasks run", requested, resolved, inputs, paths):
            earlier = folder.read(SequencesResult).runs if folder.finished else []
            runs = [one for one in earlier if one.method not in methods]
            for seed, order, label in product(range(settings.seeds), range(settings.orders), methods):
                runs.append(sequence(settings.seed + seed, order, label))
            result = SequencesResult(
                model=settings.model,
                source=os.fspath(source),
                sizes={task.name: (len(task.train), len(task.test)) for task in given},
                settings=settings.model_dump(include={"epochs", "batch_size", "dev"})
                | {"max_length": length},
                standings=standings(runs),
                runs=runs,
                warnings=warnings,
            )
            result = paths.out_of(result)
            folder.store(result, render_sequences(result))
            return result


def _method_tables(settings: RunSettings, folder: TasksFolder) -> dict[str, dict[str, Any]]:
    """A comparison that was begun with the paper's CTR goes on with it, or its runs would be replaced."""
    if "ctr" in settings.methods or "ctr" not in (spec.partition("@")[0] for spec in settings.method):
        return settings.methods
    stored = (read_record(path, Sequence) for path in folder.sequences.glob("[!.]*.json"))
    if {one.free is not None for one in stored if one.method == "ctr"} != {
        True
    }:  # only masks leave units free
        return settings.methods
    progress.note(
        "This folder's ctr has the paper's form. To change it, set methods.ctr.routing = \"measured\"."
    )
    return settings.methods | {"ctr": {"routing": "transfer"}}


def _open_tasks(source: Any, data: Any, settings: RunSettings, warnings: progress.Warnings) -> list[Task]:
    read = partial(read_labelled, columns=settings.columns, encoding=settings.encoding, warnings=warnings)
    found, most_rows = open_tasks(source, data, read, settings.dev)
    by_name = {task.name: task for task in found}
    for name in (name for name in settings.tasks if name not in by_name):
        raise InputError(f"{source} has no task {name!r}. It has: {', '.join(by_name)}.")
    names = dict.fromkeys(settings.tasks or by_name)
    tasks = [subsample(by_name[name], settings.rows or most_rows, settings.test_rows) for name in names]
    for task in (task for task in tasks if not task.test):
        raise InputError(f"The task {task.name} has too few rows to hold any out. Give it a dev file.")
    return tasks


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _train_in_turn(
    trainer: TaskTrainer | LamolTrainer, tasks: list[Task], together: bool, about: dict[str, Any]
) -> Sequence:
    started, names = time.monotonic(), [task.name for task in tasks]
    accuracy: Matrix = [[None] * len(tasks) for _ in tasks]
    macro_f1, draws_on = copy.deepcopy(accuracy), copy.deepcopy(accuracy)
    for stage in [len(tasks) - 1] if together else range(len(tasks)):
        progress.note(
            f"{about['method']}, order {about['order'] + 1}, seed {about['seed']}: "
            + ("all tasks" if together else f"task {stage + 1} of {len(tasks)}, {names[stage]}")
        )
        record = trainer.learn(tasks if together else tasks[stage : stage + 1])
        for place, task in enumerate(tasks[: stage + 1]):
            score = trainer.score(task)
            accuracy[stage][place], macro_f1[stage][place] = score.accuracy, score.macro_f1
            draws_on[stage][place] = record.draws_on.get(task.name)
    return Sequence(
        **about,
        lr=trainer.lr,
        tasks=names,
        accuracy=accuracy,
        macro_f1=macro_f1,
        draws_on=draws_on if trainer.reliance else [],
        reliance=trainer.reliance,
        free=record.free,
        seconds=time.monotonic() - started,
    )


def figures(scores: Matrix, alone: Items[float] | None = None) -> dict[str, float | None]:
    """scores[i][j] is that of task j after stage i. `alone` is each task's when it is learned by itself."""
    table = np.array(scores, float)  # None becomes NaN
    own, final = table.diagonal(), table[-1]
    found: dict[str, float | None] = dict.fromkeys(Figures.model_fields) | {"final": float(final.mean())}
    if np.isnan(own).any():  # joint training has one stage
        return found
    found["learned"] = float(own.mean())
    if len(table) > 1:
        found["forgetting"] = float((np.nanmax(table[:-1, :-1], 0) - final[:-1]).mean())
        found["backward"] = float((final - own)[:-1].mean())
        found["forward"] = float((own - alone)[1:].mean()) if alone else None
    return found


def standings(runs: Items[Sequence]) -> list[Standing]:
    def of(own: list[Sequence], score: str) -> Figures:
        each = [figures(getattr(run, score), _alone(run, runs, score)) for run in own]
        return Figures.model_validate({name: _spread([one[name] for one in each]) for name in each[0]})

    groups = {run.method: [one for one in runs if one.method == run.method] for run in runs}
    return [
        Standing(
            method=method,
            runs=len(own),
            accuracy=of(own, "accuracy"),
            macro_f1=of(own, "macro_f1"),
            seconds=fmean(run.seconds for run in own),
        )
        for method, own in groups.items()
    ]


def _alone(run: Sequence, runs: Items[Sequence], score: str) -> list[float] | None:
    """From the method "separate" on the same encoder, over all its orders and seeds."""
    same_encoder = [one for one in runs if one.encoder == run.encoder]
    separate = [one for one in same_encoder if one.method.partition("@")[0] == "separate"]
    if not separate or run in separate or run.method == "lamol":  # its model is another one
        return None
    return [fmean(getattr(one, score)[-1][one.tasks.index(task)] for one in separate) for task in run.tasks]


def _spread(values: list[float | None]) -> Estimate | None:
    known = [value for value in values if value is not None]
    return mean_estimate(known) if len(known) == len(values) else None
