"""The pages of `facts run`, `facts periods` and `facts show`."""

from typing import Any

from keeptune.jobs.facts.records import FactArm, FactsResult, PeriodArm, PeriodsResult, Shading
from keeptune.jobs.facts.report import figures, findings
from keeptune.jobs.facts.report.curves import curves
from keeptune.jobs.facts.report.shading import documents
from keeptune.progress import duration
from keeptune.reporting.page import templates
from keeptune.reporting.sharing import shareable

_LABELS = {"epochs": "Epochs", "batch_size": "Batch size", "seed": "Seed", "four_bit": "4-bit base"}


def render_facts(result: FactsResult, *, text: bool = True) -> str:
    """report.html. With `text=False` it holds none of the user's directories, and no warnings."""
    result = result if text else shareable(result, "sets")
    about = [("Sets", result.sets), ("Facts", findings.sizes(result))]
    return _render(
        "facts.html", result=result, chart=curves(result).chart(), settings=_settings(result, about)
    )


def render_periods(result: PeriodsResult, *, text: bool = True) -> str:
    """report.html. With `text=False` it holds none of the user's directories, and no warnings."""
    result = result if text else shareable(result, "folder")
    settings = _settings(result, [("Periods", result.folder)])
    return _render("facts_periods.html", result=result, settings=settings)


def render_shading(shading: Shading) -> str:
    return _render("facts_shading.html", result=shading, documents=documents(shading))


def _render(name: str, **context: Any) -> str:
    template = templates().get_template(name)
    return template.render(figures=figures, findings=findings, training=_training, **context)


def _training(arm: FactArm | PeriodArm) -> str:
    weights = f"LoRA rank {arm.lora}" if arm.lora else "no LoRA"
    return f"rate {arm.lr:g}, {weights}, {duration(arm.seconds)}"


def _settings(result: FactsResult | PeriodsResult, about: list[tuple[str, str]]) -> list[tuple[str, str]]:
    shared = [
        (_LABELS.get(name, name), ("no", "yes")[value] if isinstance(value, bool) else str(value))
        for name, value in result.settings.items()
        if value is not None
    ]
    return [("Model", result.model), *about, *shared]
