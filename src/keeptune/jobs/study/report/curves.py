"""Loss across the stages, side by side on one axis."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from keeptune.jobs.study.arms import Arm, Facet, over_seeds, ranked
from keeptune.jobs.study.report import figures, findings
from keeptune.jobs.study.report.drawing import WIDTH, Drawing, Look, loss_axis
from keeptune.reporting.charts import INK, styled

_MOST_ARMS = 5
_MOST_POINTS = 80


def curves(facet: Facet, name: str) -> Drawing:
    shown, choice = _chosen(facet)
    probes = list(dict.fromkeys([facet.retained, facet.later]))
    height = 0.65 + 2.1 * len(probes)
    with styled(name):
        figure = Figure(figsize=(WIDTH, height))
        margins = {"left": 0.07, "right": 0.985, "bottom": 0.42 / height, "top": 1 - 0.25 / height}
        grid = figure.subplots(
            len(probes),
            len(facet.stages),
            sharex="col",
            sharey="row",
            squeeze=False,
            gridspec_kw={**margins, "wspace": 0.07, "hspace": 0.12},
        )
        for row, probe, role in zip(grid, probes, ("Retained", "Later"), strict=False):
            losses = [
                loss
                for stage, axes in enumerate(row)
                for index, arm in enumerate(shown)
                for loss in _draw(axes, arm, probe, stage, Look.number(index))
            ]
            for stage, axes in enumerate(row):
                loss_axis(axes, "" if stage else f"{role} probe: loss", among=losses)
                axes.axvline(0, color=INK, linewidth=0.8, alpha=0.4, zorder=1)
        for stage, (top, bottom) in enumerate(zip(grid[0], grid[-1], strict=True)):
            top.set_title(f"Stage {stage + 1}", color=INK, size=9, weight="bold", loc="left")
            longest = max(1.0, bottom.get_xlim()[1])
            bottom.set(xlim=(-0.03 * longest, longest), xlabel="tokens into the stage")
            bottom.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
            bottom.xaxis.set_major_formatter(FuncFormatter(lambda count, _: figures.tokens(count)))
    legend = [(arm.name, Look.number(index)) for index, arm in enumerate(shown)]
    return Drawing(name, "Across the stages", _caption(facet, shown, probes) + choice, figure, legend)


def _chosen(facet: Facet) -> tuple[list[Arm], str]:
    if len(facet.arms) <= _MOST_ARMS:
        return facet.arms, ""
    some = f" Only {_MOST_ARMS} of the {len(facet.arms)} arms are drawn:"
    order, best = ranked(facet.arms), findings.best(facet)
    if not best or len(order) < _MOST_ARMS:
        return facet.arms[:_MOST_ARMS], f"{some} the first in the plan."
    baseline = findings.baseline(facet, best)
    order.remove(baseline)
    spread = [order[round(place)] for place in np.linspace(0, len(order) - 1, _MOST_ARMS - 1)]
    shown = [arm for arm in facet.arms if arm is baseline or arm in spread]
    return shown, f"{some} the two in the headline, and others spread evenly by validation loss."


def _draw(axes: Axes, arm: Arm, probe: str, stage: int, look: Look) -> list[float]:
    """Return the losses that the axis must hold."""
    traces = [
        sorted((point.tokens, point.loss) for point in run.stages[stage].trace if point.probe == probe)
        for run in arm.runs
    ]
    traces = [trace for trace in traces if trace]
    if not traces:
        score = arm.score(probe, stage)
        end = over_seeds(sum(run.stages[stage].tokens.values()) for run in arm.runs).value
        axes.plot(end, score.value, look.marker, color=look.colour, fillstyle="none", ms=6, clip_on=False)
        if score.interval:
            axes.plot((end, end), score.interval, color=look.colour, linewidth=0.9, alpha=0.55)
        return [score.value] if score.known else []

    # Seeds may stop at different points. A mean over those still going would jump whenever one stopped.
    end = min(trace[-1][0] for trace in traces)
    places = [tokens for tokens, _ in traces[0] if tokens < end]
    places = [*places[:: math.ceil(len(places) / _MOST_POINTS) or 1], end]
    pairs = [np.array(trace).T for trace in traces]
    seeds = np.array([np.interp(places, xs, ys) for xs, ys in pairs])  # (seeds, places)
    means = [over_seeds(losses.tolist()) for losses in seeds.T]
    losses = [mean.value for mean in means]
    axes.plot(places, losses, color=look.colour, linewidth=1.5, marker=look.marker, ms=4.5, markevery=[-1])
    if len(traces) > 1:
        lows, highs = zip(*(mean.interval or (math.nan, math.nan) for mean in means), strict=True)
        axes.fill_between(places, lows, highs, color=look.colour, alpha=0.16, linewidth=0)
    for trace, last in zip(traces, seeds[:, -1], strict=True):
        if beyond := [point for point in trace if point[0] > end]:
            axes.plot(*zip((end, last), *beyond, strict=True), color=look.colour, linewidth=0.6)
            losses += [loss for _, loss in beyond]
    # An untrained model's loss would flatten all the rest.
    untrained = stage == 0 and arm.taught > 0 and len(losses) > 1
    return [loss for loss in losses[untrained:] if math.isfinite(loss)]


def _caption(facet: Facet, shown: list[Arm], probes: list[str]) -> str:
    stages = ", ".join(f"{number} is {stage}" for number, stage in enumerate(facet.stages, 1))
    parts = [
        f"Loss on {probes[0]}{f' (above) and {probes[1]} (below)' if probes[1:] else ''}. Stage {stages}.",
        "Curves follow a small sample of the test rows, so they can end a little way from the figures.",
    ]
    if any(len(arm.runs) > 1 for arm in shown):
        parts.append("Bands are 95% intervals over seeds; a thin line is a seed that trained for longer.")
    else:
        parts.append("One seed, so no intervals.")
    traced = [{point.probe for point in stage.trace} for arm in shown for stage in arm.runs[0].stages]
    if not all(each.issuperset(probes) for each in traced):
        parts.append("A hollow mark is the score after a stage that was skipped, or has no curve.")
    return " ".join(parts)
