"""A study's charts: final losses against the mixture and against each other, and loss across the stages."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter

from keeptune.jobs.study import findings
from keeptune.jobs.study.analysis import (
    ArmSummary,
    Facet,
    Mean,
    facets,
    grouped,
    names,
    over_seeds,
    ranked,
    spelled,
    varying,
    without,
)
from keeptune.jobs.study.records import StudyResult
from keeptune.reporting.charts import (
    INK,
    Drawing,
    Key,
    Look,
    drawing,
    interval_bars,
    line_legend,
    round_ticks,
    value_axis,
)

_MOST_LINES = 4
_MOST_GROUPS = 8
_MOST_NUMBERS = 20
_LABEL_ROOM = 15, 11  # pixels, across and up
_MOST_ARMS = 5
_MOST_POINTS = 80


def save_charts(result: StudyResult, folder: str | os.PathLike[str]) -> list[Path]:
    """Write mixture.svg, frontier.svg and curves.svg, those that apply.

    Where arms have different probes, each group's files end in its number: curves-1.svg, curves-2.svg.
    """
    parts = facets(result)
    return [one.save(Path(folder, f"{one.name}.svg")) for facet in parts for one in charts_of(facet, parts)]


def charts_of(facet: Facet, parts: list[Facet]) -> list[Drawing]:
    suffix = f"-{parts.index(facet) + 1}" if len(parts) > 1 else ""
    kinds = {"mixture": mixture, "frontier": frontier, "curves": curves}
    return [chart for name, draw in kinds.items() if (chart := draw(facet, name + suffix))]


def abbreviated(count: float) -> str:
    return EngFormatter(sep="")(float(f"{count:.3g}")).replace("G", "B")


def mixture(facet: Facet, name: str) -> Drawing | None:
    lines, choice = _series(facet)
    if not lines:
        return None
    later_stage = len(facet.stages) > 1
    caption = f"Loss on {facet.retained}; lower is better. {_bars(facet)}{choice}"
    if later_stage:
        caption += " Where the dashed line is flat and the solid one falls, mixing helps only later on."
    with drawing(f"{_kept(facet)} loss against the mixture", caption, 3.7, name=name) as chart:
        chart.legend = [Key(label, Look.number(index)) for index, label in enumerate(lines) if label]
        axes = chart.figure.add_axes((0.07, 0.125, 0.915, 0.79))
        for index, arms in enumerate(lines.values()):
            mixes, look = [arm.values["mix"] for arm in arms], Look.number(index)
            _line(axes, mixes, [arm.retained for arm in arms], look, "-")
            if later_stage:
                _line(axes, mixes, [arm.learned for arm in arms], look, "--")
        mixes = sorted({arm.values["mix"] for arms in lines.values() for arm in arms})
        ticks = mixes[:1]
        for mix in mixes:
            if mix - ticks[-1] > 0.035 * (mixes[-1] - mixes[0]):
                ticks.append(mix)
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.set_xlabel("mix: the share of the domain set that enters pretraining")
        value_axis(axes, "Loss, nats per token")
        if later_stage:
            styles = {"retained: after the last stage": "-", "learned: just after teaching": "--"}
            line_legend(axes, {label: Line2D([], [], color=INK, ls=style) for label, style in styles.items()})
    return chart


def _series(facet: Facet) -> tuple[dict[str, list[ArmSummary]], str]:
    """Lines of arms that differ only in `mix`, and what to say of any arms left out."""
    mixed = [arm for arm in facet.arms if isinstance(arm.values.get("mix"), int | float)]
    mixed.sort(key=lambda arm: arm.values["mix"])
    if len({arm.values["mix"] for arm in mixed}) < 2:
        return {}, ""
    groups = grouped(mixed, lambda arm: without(arm.values, ["mix"]))
    labels = names([without(arms[0].values, ["mix"]) for arms in groups]) if groups[1:] else [""]
    lines = [(label, arms) for label, arms in zip(labels, groups, strict=True) if len(arms) > 1]
    if not lines:
        line = [(ranked(arms) or arms)[0] for arms in grouped(mixed, lambda arm: arm.values["mix"])]
        how = "the best by validation loss" if ranked(mixed) else "the first"
        return {"": line}, f" The arms differ in more than the mixture: at each, {how} is drawn."
    why = "those that have a counterpart at another mixture"
    if len(lines) > _MOST_LINES:
        order = ranked(mixed)
        lines.sort(key=lambda line: min(map(order.index, ranked(line[1])), default=len(order)))
        why = (
            f"the {_MOST_LINES} lines {'that reach the lowest validation loss' if order else 'listed first'}"
        )
        lines = lines[:_MOST_LINES]
    drawn = sum(len(arms) for _, arms in lines)
    choice = f" Only {drawn} of the {len(facet.arms)} arms are drawn: {why}." * (drawn < len(facet.arms))
    return dict(lines), choice


def _line(axes: Axes, mixes: Sequence[float], means: Sequence[Mean], look: Look, style: str) -> None:
    losses, face = [mean.value for mean in means], look.colour if style == "-" else "none"
    axes.plot(mixes, losses, color=look.colour, ls=style, lw=1.5, marker=look.marker, ms=5, mfc=face)
    for mix, mean in zip(mixes, means, strict=True):
        interval_bars(axes, mix, mean.value, look, None, mean.interval)


def frontier(facet: Facet, name: str) -> Drawing | None:
    front = findings.on_frontier(facet)
    if not front:
        return None
    scored = [arm for arm in facet.arms if arm.retained.known and arm.later.known]
    groups = _groups(scored)
    looks = {arm: Look.number(index) for index, arms in enumerate(groups.values()) for arm in arms}
    best = findings.best(facet)
    crowded = len(scored) > _MOST_NUMBERS
    numbered = [arm for arm in (best, *front, *([] if crowded else scored)) if arm and arm in scored]
    beside = len(facet.stages) > 1
    caption = (
        f"Loss on {facet.retained} against loss on {facet.later}, after the last stage; down and to the left "
        f"is better. {_bars(facet)} Outlined marks, joined by steps, are the frontier: no other arm’s mean "
        "is better on both. A number beside a mark is its arm’s."
    )
    if best in scored:
        caption += " The ring is the best by validation loss."
    if beside:
        caption += " On the right are the same arms, by how well they had learned."
    key = "; ".join(f"{number} is {arm.name}" for number, arm in enumerate(facet.arms, 1) if arm in numbered)
    with drawing(f"{_kept(facet)} against later loss", caption, 3.9, name=name) as chart:
        chart.legend = [Key(label, Look.number(index)) for index, label in enumerate(groups)]
        chart.footnote = f"Arm {key}."
        left = chart.figure.add_axes((0.07, 0.12, 0.56 if beside else 0.915, 0.86))
        panels = [(left, "Later loss", {arm: arm.later for arm in scored})]
        if beside:
            right = chart.figure.add_axes((0.67, 0.12, 0.315, 0.86), sharey=left)
            right.tick_params(labelleft=False)
            panels.append((right, "Learned loss", {arm: arm.learned for arm in scored}))
        for axes, _, across in panels:
            for arm, mean in across.items():
                _point(axes, mean, arm.retained, looks[arm], arm in front, arm is best)
        xs, ys = [arm.later.value for arm in front], [arm.retained.value for arm in front]
        kept = [arm.retained.value for arm in scored]
        rightmost = max(arm.later.value for arm in scored)
        left.step([*xs, rightmost], [*ys, ys[-1]], where="post", color=INK, alpha=0.7, lw=1.4, zorder=1)
        for axes, label, across in panels:
            value_axis(axes, f"{_kept(facet)} loss" if axes is left else "")
            # Learned losses that barely differ must look alike beside retained ones that do.
            value_axis(axes, label, "x", least=0 if axes is left else (max(kept) - min(kept)) / 2)
            if axes is left or not crowded:
                _number(axes, facet, {arm: across[arm] for arm in numbered}, best, below=crowded)
    return chart


def _groups(arms: list[ArmSummary]) -> dict[str, list[ArmSummary]]:
    """A colour for each of a few arms, or else for each value of the variable that matters most."""
    if len(arms) <= _MOST_GROUPS:
        return {arm.name: [arm] for arm in arms}
    variables = varying([arm.values for arm in arms])
    for variable in sorted(variables, key=lambda name: (name != "method", name != "mix")):
        groups: dict[str, list[ArmSummary]] = {}
        for arm in arms:
            groups.setdefault(f"{variable}={spelled(arm.values.get(variable))}", []).append(arm)
        if len(groups) <= 2 * _MOST_GROUPS:
            return groups
    return {"every arm": arms}


def _point(axes: Axes, x: Mean, y: Mean, look: Look, outlined: bool, ringed: bool) -> None:
    interval_bars(axes, x.value, y.value, look, x.interval, y.interval)
    axes.plot(x.value, y.value, look.marker, color=look.colour, ms=6.5, mec=INK, mew=1.3 * outlined, zorder=3)
    if ringed:
        axes.plot(x.value, y.value, "o", color=INK, fillstyle="none", markersize=15, clip_on=False)


def _number(
    axes: Axes, facet: Facet, across: dict[ArmSummary, Mean], best: ArmSummary | None, below: bool
) -> None:
    """Where two numbers would overlap, the first is written and the other left out."""
    taken: list[np.ndarray] = []
    for arm, mean in across.items():
        point = mean.value, arm.retained.value
        place = axes.transData.transform(point)
        if mean.known and not any((abs(place - other) < _LABEL_ROOM).all() for other in taken):
            taken.append(place)
            gap = 6.5 if arm is best else 4
            offset = (-gap - 9, -gap - 6) if below else (gap, gap)  # nothing lies below the frontier
            text = str(facet.arms.index(arm) + 1)
            axes.annotate(text, point, offset, textcoords="offset points", color=INK, size=7.5)


def _kept(facet: Facet) -> str:
    return "Retained" if len(facet.stages) > 1 else "Learned"


def _bars(facet: Facet) -> str:
    several = any(len(arm.runs) > 1 for arm in facet.arms)
    return "Bars are 95% intervals over seeds." if several else "One seed, so no intervals."


def curves(facet: Facet, name: str) -> Drawing:
    shown, choice = _chosen(facet)
    probes = list(dict.fromkeys([facet.retained, facet.later]))
    height = 0.65 + 2.1 * len(probes)
    with drawing("Across the stages", _caption(facet, shown, probes) + choice, height, name=name) as chart:
        chart.legend = [Key(arm.name, Look.number(index)) for index, arm in enumerate(shown)]
        margins = {"left": 0.07, "right": 0.985, "bottom": 0.42 / height, "top": 1 - 0.25 / height}
        grid = chart.figure.subplots(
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
                for loss in _curve(axes, arm, probe, stage, Look.number(index))
            ]
            for stage, axes in enumerate(row):
                value_axis(axes, "" if stage else f"{role} probe: loss", among=losses)
                axes.axvline(0, color=INK, linewidth=0.8, alpha=0.4, zorder=1)
        for stage, (top, bottom) in enumerate(zip(grid[0], grid[-1], strict=True)):
            top.set_title(f"Stage {stage + 1}")
            longest = max(1.0, bottom.get_xlim()[1])
            bottom.set(xlim=(-0.03 * longest, longest), xlabel="tokens into the stage")
            bottom.xaxis.set_major_locator(round_ticks(4, integer=True))
            bottom.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: abbreviated(tokens)))
    return chart


def _chosen(facet: Facet) -> tuple[list[ArmSummary], str]:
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


def _curve(axes: Axes, arm: ArmSummary, probe: str, stage: int, look: Look) -> list[float]:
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
        interval_bars(axes, end, score.value, look, None, score.interval)
        return [score.value] if score.known else []

    # Seeds may stop at different points. A mean over those still training would jump whenever one stopped.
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


def _caption(facet: Facet, shown: list[ArmSummary], probes: list[str]) -> str:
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
