"""Fine-tune a model without letting it forget, and see what any fine-tune forgot."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keeptune.errors import InputError, KeeptuneError, RunError

if TYPE_CHECKING:
    from keeptune import examples, facts, tasks
    from keeptune.integrations.callback import ForgettingCallback
    from keeptune.integrations.protect import protect
    from keeptune.integrations.tracking import TrackerCallback
    from keeptune.jobs.cache import cache
    from keeptune.jobs.check import check
    from keeptune.jobs.data import data
    from keeptune.jobs.demo import demo
    from keeptune.jobs.inspect import inspect
    from keeptune.jobs.load import load
    from keeptune.jobs.repair import repair
    from keeptune.jobs.report import report
    from keeptune.jobs.study import study
    from keeptune.jobs.sweep import sweep
    from keeptune.jobs.tune import tune
    from keeptune.measure.tracker import ForgettingTracker
    from keeptune.runs.inspection import InspectResult
    from keeptune.runs.preview import Preview
    from keeptune.runs.records import Result
    from keeptune.runs.study import StudyOutline, StudyResult
    from keeptune.runs.sweep import SweepResult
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
    "cache",
    "check",
    "data",
    "demo",
    "examples",
    "facts",
    "inspect",
    "load",
    "protect",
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
    "InspectResult": "runs.inspection",
    "ForgettingTracker": "measure.tracker",
    "TrackerCallback": "integrations.tracking",
    "Method": "train.method",
    "MethodSettings": "train.method",
    "Preview": "runs.preview",
    "Result": "runs.records",
    "StudyOutline": "runs.study",
    "StudyResult": "runs.study",
    "SweepResult": "runs.sweep",
    "cache": "jobs.cache",
    "check": "jobs.check",
    "data": "jobs.data",
    "demo": "jobs.demo",
    "inspect": "jobs.inspect",
    "load": "jobs.load",
    "protect": "integrations.protect",
    "repair": "jobs.repair",
    "report": "jobs.report",
    "study": "jobs.study",
    "sweep": "jobs.sweep",
    "tune": "jobs.tune",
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
