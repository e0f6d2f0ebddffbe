"""A study's page, and its charts as files."""

import os
from pathlib import Path

from keeptune.jobs.study.arms import Facet, facets, spelled, varying
from keeptune.jobs.study.records import StudyResult
from keeptune.jobs.study.report import figures, findings
from keeptune.jobs.study.report.curves import curves
from keeptune.jobs.study.report.drawing import Drawing
from keeptune.jobs.study.report.plots import frontier, mixture, on_frontier
from keeptune.jobs.study.resistance import matches, predictors
from keeptune.progress import duration
from keeptune.reporting.page import templates


def render_study(result: StudyResult) -> str:
    """report.html."""
    parts = facets(result)
    sections = [
        {
            "facet": facet,
            "charts": [drawing.chart() for drawing in _drawings(facet, parts)],
            "best": findings.best(facet),
            "frontier": on_frontier(facet),
            "predictors": predictors(facet),
            "matches": matches(facet),
        }
        for facet in parts
    ]
    template = templates().get_template("study.html")
    return template.render(
        study=result,
        facets=parts,
        sections=sections,
        settings=_settings(result),
        findings=findings,
        figures=figures,
    )


def save_charts(result: StudyResult, folder: str | os.PathLike[str]) -> list[Path]:
    """Write mixture.svg, frontier.svg and curves.svg, those that apply.

    Where arms have different probes, each group's files end in its number: curves-1.svg, curves-2.svg.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    parts = facets(result)
    return [one.save(Path(folder, f"{one.name}.svg")) for facet in parts for one in _drawings(facet, parts)]


def _drawings(facet: Facet, parts: list[Facet]) -> list[Drawing]:
    suffix = f"-{parts.index(facet) + 1}" if len(parts) > 1 else ""
    kinds = {"mixture": mixture, "frontier": frontier, "curves": curves}
    return [drawing for name, draw in kinds.items() if (drawing := draw(facet, name + suffix))]


def _settings(result: StudyResult) -> list[tuple[str, str]]:
    rows = [("Model", result.model), ("Parameters", f"{result.parameters:,}")]
    rows += [(f"Data: {name}", source) for name, source in result.data.items()]
    if runs := result.runs:
        varied = varying([run.values for run in runs])
        rows += [(name, spelled(value)) for name, value in runs[0].values.items() if name not in varied]
        # A stage that several arms share was trained once.
        seconds = {stage.key: stage.seconds for run in runs for stage in run.stages if stage.steps}
        rows += [
            ("Seed numbers", ", ".join(map(str, sorted({run.seed for run in runs})))),
            ("Stages trained", f"{len(seconds):,}, in {duration(sum(seconds.values()))}"),
        ]
    return rows
