"""The pages of `tasks add` and `tasks run`."""

import json
from typing import Any

from keeptune.jobs.tasks.records import SequencesResult, TasksResult
from keeptune.jobs.tasks.report import added, figures, findings, maps
from keeptune.progress import duration
from keeptune.reporting.formats import count
from keeptune.reporting.page import templates
from keeptune.reporting.sharing import shareable

_LABELS = {"epochs": "Epochs", "batch_size": "Batch size", "max_length": "Tokens a row"}
_TRAINED = {
    "adapter": "plug-ins in the encoder",
    "full": "the whole encoder",
    "frozen": "a plug-in after the frozen encoder",
}


def render_tasks(result: TasksResult, text: bool = True) -> str:
    """report.html. With `text=False` it holds no directories, warnings or names of labels."""
    result = result if text else shareable(result)
    design = result.design
    settings = [
        ("Model", result.model),
        ("Method", result.method),
        ("Trains", _TRAINED[design.encoder] + ", and its layer norms" * design.norms),
        *([("Plug-in width", count(design.width, "hidden unit"))] if design.encoder != "full" else []),
        *_settings({"max_length": result.max_length} | result.settings),
    ]
    return _render("tasks_added.html", result=result, text=text, added=added, settings=settings)


def render_sequences(result: SequencesResult, text: bool = True) -> str:
    """report.html. With `text=False` it holds no directories or warnings."""
    result = result if text else shareable(result, "source")
    settings = [
        ("Model", result.model),
        ("Tasks", result.source),
        ("Scored on", findings.scored_rows(result)),
        *_settings({name: value for name, value in result.settings.items() if name != "dev"}),
    ]
    return _render("tasks_run.html", result=result, findings=findings, trained=_TRAINED, settings=settings)


def _render(name: str, **context: Any) -> str:
    return templates().get_template(name).render(figures=figures, maps=maps, duration=duration, **context)


def _settings(values: dict[str, Any]) -> list[tuple[str, str]]:
    """A method's are written as in a --config file."""
    return [
        (_LABELS.get(name, name), value if isinstance(value, str) else json.dumps(value))
        for name, value in values.items()
        if value is not None
    ]
