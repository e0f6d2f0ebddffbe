"""lm-eval's tasks, run by lm-eval and paired document by document. It is imported only when asked for."""

import copy
import hashlib
import json
import logging
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keeptune import progress
from keeptune.errors import InputError, first_line
from keeptune.measure.statistics import paired_accuracy
from keeptune.models.modes import evaluating, seeded
from keeptune.models.placement import Placement
from keeptune.runs.records import TaskResult

_SEED = 1234  # lm-eval's own, so that few-shot examples are those of its command
_BATCH_ON_CPU, _BATCH_ON_GPU = 4, 8
_GROUP = re.compile(r"""^group: *["']?([^\s"']+)""", re.MULTILINE)
_RIGHT_OR_WRONG = re.compile(r"(^|_)(acc|accuracy|em|exact|match|correct)(?![a-z])")


@dataclass(frozen=True)
class TaskScores:
    documents: int
    values: dict[str, dict[int, Any]]  # by metric, then by document
    totals: dict[str, float]


@dataclass(frozen=True)
class Harness:
    """Loaded once, so that both models meet the very same documents."""

    tasks: dict[str, Any]
    groups: dict[str, str]  # by task, the requested group that it is a part of
    definitions: list[Path]
    limit: int | None

    def digest(self) -> str:
        content = hashlib.sha256()
        for path in self.definitions:
            content.update(path.read_bytes())
        for name, task in self.tasks.items():
            documents = list(islice(task.eval_docs, self.limit))
            content.update(json.dumps([name, documents], sort_keys=True, default=str).encode())
        return content.hexdigest()

    def run(
        self, model: Any, tokenizer: Any, placement: Placement, context_length: int, label: str
    ) -> dict[str, TaskScores]:
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        progress.note(f"Running lm-eval on {label}.")
        with _quiet_and_seeded(), evaluating(model), placement.autocast():
            # The wrapper ties the weights again, which would discard an output head trained apart.
            model.tie_weights = lambda: None
            try:
                wrapped = HFLM(
                    model,
                    backend="causal",
                    tokenizer=copy.deepcopy(tokenizer),  # it may be given a padding token
                    batch_size=_BATCH_ON_CPU if placement.device.type == "cpu" else _BATCH_ON_GPU,
                    softmax_dtype=torch.float32,
                )
            finally:
                del model.tie_weights
            wrapped._max_length = min(wrapped.max_length, context_length)
            scores = {}
            for name, task in self.tasks.items():
                task.set_fewshot_seed(_SEED)
                try:
                    output = evaluate(wrapped, {"tasks": {name: task}}, self.limit, bootstrap_iters=0)
                except (RuntimeError, MemoryError):
                    raise
                except Exception as error:  # A task runs its own templates and functions.
                    raise InputError(
                        f"lm-eval cannot run {name}: {first_line(error)}. Correct the task, or leave it out."
                    ) from error
                scores[name] = _scores(output, name)
        return scores


def open_harness(names: Sequence[str], limit: int | None) -> Harness:
    if find_spec("lm_eval") is None:
        raise InputError("--lm-eval needs lm-eval. In keeptune's folder, run: pip install '.[lm-eval]'")
    tasks, groups, definitions = {}, {}, []
    with _quiet_and_seeded():
        for name, manager, specs, files in _resolved(names):
            definitions += files
            for spec in specs:
                loaded = _load(manager, spec, name)
                for task_name, task in loaded["tasks"].items():
                    if task_name in tasks:
                        raise InputError(f"--lm-eval holds the task {task_name} twice. Give it once.")
                    if getattr(task, "UNSAFE_CODE", False):
                        raise InputError(
                            f"The task {task_name} runs code that the model writes, which keeptune never "
                            "does. Leave it out of --lm-eval."
                        )
                    if task.get_config("num_fewshot") is None:
                        task.set_config(key="num_fewshot", value=0)
                    tasks[task_name] = task
                    if loaded["groups"]:
                        groups[task_name] = next(iter(loaded["groups"]))
    return Harness(tasks, groups, definitions, limit)


def _resolved(names: Sequence[str]) -> Iterator[tuple[str, Any, list[str], list[Path]]]:
    """For each name: the manager that knows it, what to load, and the user's files that define it."""
    from lm_eval.tasks import TaskManager

    registry = None  # indexing lm-eval's own tasks is slow, and local files do without it
    for name in names:
        path = Path(name).expanduser()
        if path.is_file() and (group := _GROUP.search(path.read_text("utf-8", "replace"))):
            # A group names its tasks, which may be lm-eval's own or be defined beside it.
            yield name, TaskManager(include_path=path.parent), [group[1]], [path]
        elif path.is_file():
            yield name, TaskManager(include_defaults=False), [str(path)], [path]
        elif files := sorted(path.rglob("*.yaml")):
            manager = TaskManager(include_path=path, include_defaults=False)
            if not manager.all_subtasks:
                raise InputError(f"{name} holds no lm-eval task. A task's YAML file needs a `task` key.")
            yield name, manager, manager.all_subtasks, files
        elif path.suffix in (".yaml", ".yml") or "/" in name:
            raise InputError(f"--lm-eval {name}: no such task file, or folder of them. Check the path.")
        else:
            registry = registry or TaskManager()
            if name not in registry.all_tasks:
                close = get_close_matches(name, registry.all_tasks, 1)
                cure = f"Did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists those it has."
                raise InputError(f"--lm-eval {name}: lm-eval has no such task. {cure}")
            yield name, registry, [name], []


def _load(manager: Any, spec: str, name: str) -> Any:
    try:
        return manager.load([spec])
    except MemoryError:
        raise
    except Exception as error:  # YAML, templates, the task's own functions, and its data set.
        raise InputError(
            f"--lm-eval {name} cannot be loaded: {first_line(error)}. "
            "Check the task's file, and that its data set can be reached."
        ) from error


def _scores(output: Any, name: str) -> TaskScores:
    documents: dict[str, dict[int, Any]] = {}
    samples = output["samples"][name]
    higher_is_better = output["higher_is_better"].get(name, {})
    for sample in samples:
        for metric in sample["metrics"]:
            if higher_is_better.get(metric) is not False:
                key = _label(metric, sample["filter"])
                documents.setdefault(key, {})[sample["doc_id"]] = sample[metric]
    totals = {
        _label(*key.split(",", 1)): float(value)
        for key, value in output["results"][name].items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float | np.number)
    }
    return TaskScores(len({sample["doc_id"] for sample in samples}), documents, totals)


def _label(metric: str, answer_filter: str) -> str:
    return metric if answer_filter == "none" else f"{metric} ({answer_filter})"


@contextmanager
def _quiet_and_seeded() -> Iterator[None]:
    """Tasks draw from the global generators, which are the caller's and are put back."""
    logger = logging.getLogger("lm_eval")
    level, python_state, numpy_state = logger.level, random.getstate(), np.random.get_state()
    logger.setLevel(logging.ERROR)
    random.seed(0)
    np.random.seed(_SEED)
    try:
        with seeded(_SEED):
            yield
    finally:
        logger.setLevel(level)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def pair_tasks(
    before: Mapping[str, TaskScores], after: Mapping[str, TaskScores], groups: Mapping[str, str]
) -> dict[str, TaskResult]:
    """A group comes before its tasks. It is pooled, since of many tasks judged apart some fall by chance."""
    results: dict[str, TaskResult] = {}
    for name, old in before.items():
        if (group := groups.get(name)) and group not in results:
            results[group] = _pooled(
                [(before[task], after[task]) for task in before if groups.get(task) == group]
            )
        new = after[name]
        metric, pairs = _marks(old, new)
        results[name] = TaskResult(
            documents=old.documents,
            group=group,
            metric=metric,
            accuracy=paired_accuracy(list(pairs.values())),
            lost=[document for document, pair in pairs.items() if pair == (True, False)],
            gained=[document for document, pair in pairs.items() if pair == (False, True)],
            metrics={
                key: (value, new.totals[key])
                for key, value in old.totals.items()
                if np.isfinite([value, new.totals.get(key, np.nan)]).all()  # JSON has no infinity
            },
        )
    return results


def _pooled(tasks: Sequence[tuple[TaskScores, TaskScores]]) -> TaskResult:
    marks = [_marks(old, new) for old, new in tasks]
    pairs = [pair for _, found in marks for pair in found.values()]
    return TaskResult(
        documents=len(pairs) or sum(old.documents for old, _ in tasks),
        metric=", ".join(dict.fromkeys(metric for metric, _ in marks if metric)) or None,
        accuracy=paired_accuracy(pairs),
    )


def _marks(before: TaskScores, after: TaskScores) -> tuple[str | None, dict[int, tuple[bool, bool]]]:
    """The task's first metric that is 0 or 1 on every document, and its marks."""
    for metric, old in before.values.items():
        new = after.values.get(metric, {})
        values = [*old.values(), *new.values()]
        binary = all(isinstance(value, Real | np.bool_) and value in (0, 1) for value in values)
        # A graded score such as ROUGE is 0 throughout for a model that is weak enough.
        if binary and old.keys() == new.keys() and (len(set(values)) == 2 or _RIGHT_OR_WRONG.search(metric)):
            return metric, {document: (bool(old[document]), bool(new[document])) for document in old}
    return None, {}
