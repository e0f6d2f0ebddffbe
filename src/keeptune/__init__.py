"""Fine-tune a model without letting it forget, and see what any fine-tune forgot."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keeptune.errors import InputError, KeeptuneError, RunError

if TYPE_CHECKING:
    from keeptune import examples, facts, tasks
    from keeptune.integrations.callback import ForgettingCallback
    from keeptune.integrations.protect import protect
    from keeptune.integrations.tracking import TrackerCallback
    from keeptune.jobs.cache.run import cache
    from keeptune.jobs.chat.run import chat
    from keeptune.jobs.check.run import check
    from keeptune.jobs.data.records import Preview
    from keeptune.jobs.data.run import data
    from keeptune.jobs.export.run import export
    from keeptune.jobs.inspect.records import InspectResult
    from keeptune.jobs.inspect.run import inspect
    from keeptune.jobs.load import load
    from keeptune.jobs.push.run import push
    from keeptune.jobs.report.run import report
    from keeptune.jobs.study.records import StudyOutline, StudyResult
    from keeptune.jobs.study.run import study
    from keeptune.jobs.sweep.records import SweepResult
    from keeptune.jobs.sweep.run import sweep
    from keeptune.jobs.tune.demo import demo
    from keeptune.jobs.tune.dry_run import TuneOutline, dry_run
    from keeptune.jobs.tune.repair import repair
    from keeptune.jobs.tune.run import tune
    from keeptune.measure.tracker import ForgettingTracker
    from keeptune.runs.records import Result
    from keeptune.train.method import Method, MethodSettings

__all__ = [
    "ForgettingCallback",
    "ForgettingTracker",
    "InputError",
    "InspectResult",
    "KeeptuneError",
    "Method",
    "MethodSettings",
    "Preview",
    "Result",
    "RunError",
    "StudyOutline",
    "StudyResult",
    "SweepResult",
    "TrackerCallback",
    "TuneOutline",
    "cache",
    "chat",
    "check",
    "data",
    "demo",
    "dry_run",
    "examples",
    "export",
    "facts",
    "inspect",
    "load",
    "protect",
    "push",
    "repair",
    "report",
    "study",
    "sweep",
    "tasks",
    "tune",
]

# Importing torch takes seconds, so nothing is imported until it is used.
_HOMES = {
    "ForgettingCallback": "integrations.callback",
    "InspectResult": "jobs.inspect.records",
    "ForgettingTracker": "measure.tracker",
    "TrackerCallback": "integrations.tracking",
    "Method": "train.method",
    "MethodSettings": "train.method",
    "Preview": "jobs.data.records",
    "Result": "runs.records",
    "StudyOutline": "jobs.study.records",
    "StudyResult": "jobs.study.records",
    "SweepResult": "jobs.sweep.records",
    "TuneOutline": "jobs.tune.dry_run",
    "cache": "jobs.cache.run",
    "chat": "jobs.chat.run",
    "check": "jobs.check.run",
    "data": "jobs.data.run",
    "demo": "jobs.tune.demo",
    "dry_run": "jobs.tune.dry_run",
    "export": "jobs.export.run",
    "inspect": "jobs.inspect.run",
    "load": "jobs.load",
    "protect": "integrations.protect",
    "push": "jobs.push.run",
    "repair": "jobs.tune.repair",
    "report": "jobs.report.run",
    "study": "jobs.study.run",
    "sweep": "jobs.sweep.run",
    "tune": "jobs.tune.run",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in ("examples", "facts", "tasks"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
