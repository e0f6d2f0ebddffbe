"""The HTML pages. Each is one file that needs no network and no script."""

import math
import re
from functools import cache
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from keeptune.reporting import charts, excerpts, formats, leads, tables
from keeptune.reporting.scales import Scale
from keeptune.reporting.sharing import without_text
from keeptune.runs.records import Result, Role, RunData

_ROLES: tuple[Role, ...] = ("learn", "keep")
_FORGOTTEN_ROWS = 6
_LEARNED_ROWS = 3
_GENERATIONS = 8


def render_page(evidence: RunData, *, text: bool = True) -> str:
    """report.html. With `text=False` it holds none of the user's text, and can be shared."""
    if not text:
        evidence = without_text(evidence)
    result = evidence.result
    template = templates().get_template("report.html")
    return template.render(
        result=result,
        text_left_out=not text or any(not item.pieces for item in evidence.items),
        charts=charts.run_charts(evidence),
        forests=_forests({"": result}),
        forgotten=excerpts.most_changed(evidence, "keep", _FORGOTTEN_ROWS),
        learned=excerpts.most_changed(evidence, "learn", _LEARNED_ROWS),
        lost=[flip for role in _ROLES[::-1] for flip in excerpts.flips(evidence, role, now_right=False)],
        gained=[flip for role in _ROLES for flip in excerpts.flips(evidence, role, now_right=True)],
        failing=excerpts.flipped_replies(evidence, now_passing=False),
        passing=excerpts.flipped_replies(evidence, now_passing=True),
        answered=any(item.right_before is not None for item in evidence.items),
        generations=evidence.generations[:_GENERATIONS],
    )


def render_comparison(runs: dict[str, RunData]) -> str:
    """Runs on the same probes, side by side. Each links to its own report, in the folder of its name."""
    results = {name: run.result for name, run in runs.items()}
    template = templates().get_template("comparison.html")
    return template.render(
        results=results,
        links={name: f"{quote(name, safe='')}/report.html" for name in runs},
        charts=charts.comparison_charts(runs),
        forests=_forests(results),
        answers=excerpts.shared_answers(results),
        generations=_shared_generations(runs)[:_GENERATIONS],
    )


def _forests(results: dict[str, Result]) -> list[dict[str, Any]]:
    """A table of intervals for each role, on its own scale: learning is often 100 times the forgetting."""
    budgets = {result.budget.limit if result.budget else None for result in results.values()}
    limit = budgets.pop() if len(budgets) == 1 else None
    forests = []
    for role in _ROLES:
        rows = []
        for name, probes in formats.aligned_probes(list(results.values())):
            runs = [(run, probe) for run, probe in zip(results, probes, strict=True) if probe]
            if runs[0][1].role == role:
                rows.append((name, runs))
        if rows:
            mark = math.log1p(limit) if limit is not None and role == "keep" else None
            shown = [probe for _, runs in rows for _, probe in runs]
            answered = any(probe.accuracy for probe in shown)
            scale = Scale.around(shown, mark)
            forests.append({"role": role, "rows": rows, "scale": scale, "budget": mark, "answered": answered})
    return forests


def _shared_generations(runs: dict[str, RunData]) -> list[dict[str, Any]]:
    prompts: dict[tuple[str, str], dict[str, Any]] = {}
    for name, run in runs.items():
        for generation in run.generations:
            start = {"first": generation, "answers": [("Before", generation.before)]}
            entry = prompts.setdefault((generation.probe, generation.prompt), start)
            entry["answers"].append((name, generation.after))
    return list(prompts.values())


def _finalize(value: object) -> object:
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return formats.printable(str(value).replace("\r\n", "\n")) if plain else value


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("keeptune.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(formats=formats, leads=leads, tables=tables, shades=excerpts.SHADES)
    environment.filters.update(
        signed=lambda value, digits=3: formats.signed(value, digits).replace("-", "−"),
        percent=lambda change: formats.percent(change).replace("-", "−").replace("x", "×"),
        interval=lambda probe: formats.interval(probe).replace("-", "−"),
        counted=formats.count,
        typeset=lambda text: re.sub(r"(?<![^\s\[])-(?=\d)", "−", text.replace(" -> ", " → ")),
    )
    return environment
