"""`keeptune tasks add`: one more task, from one file."""

import os
from collections.abc import Mapping

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Source
from keeptune.jobs.tasks.data import Task, check_task, hold_out, read_labelled
from keeptune.jobs.tasks.methods import DEFAULT_METHOD, make_method, method_label
from keeptune.jobs.tasks.methods.base import Joint, TaskMethod
from keeptune.jobs.tasks.network import load_encoder, row_length
from keeptune.jobs.tasks.records import TasksFolder, TasksResult
from keeptune.jobs.tasks.report import render_tasks
from keeptune.jobs.tasks.serving import load_trainer, save_encoder, save_trainer
from keeptune.jobs.tasks.trainer import DEFAULT_MODEL, TaskSettings, TaskTrainer, new_model
from keeptune.runs.paths import Paths, short_name
from keeptune.setup.run import guarded, open_run
from keeptune.setup.settings import Config, build

_MOST_HELD_OUT = 500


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
    """Train the model in `folder` on the task `name`. The first task makes the folder, and fixes the method.

    It is scored on `eval`, or else on a tenth of the rows. If anything fails, the model stays as it was.
    """
    model = None if model is None else os.fspath(model)
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = build(AddSettings, config, arguments)
        home, paths, warnings = TasksFolder(folder), Paths([file, eval]), progress.Warnings()
        if not name.strip():
            raise InputError("A task needs a name.")
        if settings.method is not None and len(settings.method) != 1:
            raise InputError("A task model has one method. Give one.")
        home.require_ours_or_empty()
        rows = read_labelled(file, settings.columns, settings.encoding, warnings)
        if eval is None:
            task = Task(name, *hold_out(rows, _MOST_HELD_OUT))
        else:
            task = Task(name, rows, read_labelled(eval, settings.columns, settings.encoding, warnings))
        if not task.test:
            warnings.add(f"{name} has too few rows to hold any out, so it is not scored. Give --eval FILE.")
        # Every task has its own data and settings, so there are none to tell one run from another.
        with open_run(home, "tasks add", {}, {}, {}, paths):
            if home.weights.exists():
                trainer, stored = load_trainer(home, settings)
                _require_compatible(trainer, stored, name, settings, config, home)
                encoder_name, earlier = stored.model, stored.tasks
            else:
                trainer = _new_trainer(settings, config)
                encoder_name, earlier = short_name(settings.model or DEFAULT_MODEL), []
            check_task(task, trainer.tokenizer, trainer.max_length, warnings)
            if not earlier:
                save_encoder(home, trainer.model.body.encoder, trainer.tokenizer)
            label = method_label(trainer.method, trainer.model.design.encoder)
            progress.note(
                f"Learning {name}: {len(task.train):,} rows of {len(task.labels)} labels, by {label}."
            )
            record = trainer.learn([task])
            record = record.model_copy(update={"score": trainer.score(task) if task.test else None})
            result = trainer.describe(encoder_name, [*earlier, record], paths.shortened(warnings))
            page = render_tasks(result)
            save_trainer(home, trainer, result)
            home.store(result, page)
            return result


def _new_trainer(settings: AddSettings, config: Config) -> TaskTrainer:
    spec, *_ = settings.method or settings.methods or [DEFAULT_METHOD]  # a table of settings names it too
    method, mode = make_method(spec, settings.methods, config)
    if not isinstance(method, TaskMethod) or isinstance(method, Joint):
        raise InputError(
            f"{method.name} is a baseline for `keeptune tasks run` only. Choose another --method."
        )
    settings.require_used([(method, mode)])
    encoder, tokenizer = load_encoder(settings.model or DEFAULT_MODEL)
    length = row_length(settings.max_length, encoder, tokenizer)
    return TaskTrainer(new_model(encoder, method, mode, settings), tokenizer, method, length, settings)


def _require_compatible(
    trainer: TaskTrainer,
    stored: TasksResult,
    name: str,
    settings: AddSettings,
    config: Config,
    home: TasksFolder,
) -> None:
    """What the first task fixed may be repeated, and not changed."""
    if name in trainer.names:
        raise InputError(f"{home.path} already has a task {name}. Give the new one another name.")
    own, table = trainer.method.name, trainer.method.settings.model_dump(mode="json")
    tables = {own: table | settings.methods.get(own, {})}
    method, mode = make_method((settings.method or [stored.method])[0], tables, config)
    pairs = {
        "--method": (method_label(method, mode), stored.method),
        "--model": (settings.model and short_name(settings.model), short_name(stored.model)),
        "--max-length": (settings.max_length, stored.max_length),
        "width": (settings.width, int(trainer.memory.get("width", stored.design.width))),  # before any growth
        f"[methods.{own}]": (method.settings.model_dump(mode="json"), table),
    }
    for flag, (asked, fixed) in pairs.items():
        if asked not in (None, fixed):
            raise InputError(f"{home.path} was begun with {flag} {fixed}. Leave it out, or use a new folder.")
    settings.require_used([(method, mode)])
