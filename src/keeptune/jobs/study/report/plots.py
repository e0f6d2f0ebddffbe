"""The arms' final losses: against the mixture, and against each other."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from keeptune.jobs.study.arms import Arm, Facet, Mean, grouped, names, ranked, spelled, varying, without
from keeptune.jobs.study.report import findings
from keeptune.jobs.study.report.drawing import WIDTH, Drawing, Look, loss_axis
from keeptune.jobs.sweep.frontier import undominated
from keeptune.reporting.charts import INK, styled

_MOST_LINES = 4
_MOST_GROUPS = 8
_MOST_NUMBERS = 20
_LABEL_ROOM = 15, 11  # pixels, across and up


def mixture(facet: Facet, name: str) -> Drawing | None:
    lines, choice = _series(facet)
    if not lines:
        return None
    later_stage = len(facet.stages) > 1
    with styled(name):
        figure = Figure(figsize=(WIDTH, 3.7))
        axes = figure.add_axes((0.07, 0.125, 0.915, 0.79))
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
        loss_axis(axes, "Loss, nats a token")
        if later_stage:
            keys = [Line2D([], [], color=INK, linestyle=style) for style in ("-", "--")]
            labels = ["retained: after the last stage", "learned: just after teaching"]
            place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2}
            axes.legend(keys, labels, ncols=2, frameon=False, labelcolor=INK, **place)
    caption = f"Loss on {facet.retained}; lower is better. {_bars(facet)}{choice}"
    if later_stage:
        caption += " Where the dashed line is flat and the solid one falls, mixing helps only later on."
    legend = [(label, Look.number(index)) for index, label in enumerate(lines) if label]
    return Drawing(name, f"{_kept(facet)} loss against the mixture", caption, figure, legend)


def _series(facet: Facet) -> tuple[dict[str, list[Arm]], str]:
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
    why = "those that have a twin at another mixture"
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
        if mean.interval:
            axes.plot((mix, mix), mean.interval, color=look.colour, linewidth=0.9, alpha=0.55)


def on_frontier(facet: Facet) -> list[Arm]:
    """The arms that no other beats on both retained and later loss, from the lowest later loss."""
    scored = [arm for arm in facet.arms if arm.retained.known and arm.later.known]
    if len(scored) < 2 or facet.later == facet.retained:
        return []
    marks = undominated([(-arm.retained.value, arm.later.value) for arm in scored])
    return sorted(compress(scored, marks), key=lambda arm: arm.later.value)


def frontier(facet: Facet, name: str) -> Drawing | None:
    front = on_frontier(facet)
    if not front:
        return None
    scored = [arm for arm in facet.arms if arm.retained.known and arm.later.known]
    groups = _groups(scored)
    looks = {arm: Look.number(index) for index, arms in enumerate(groups.values()) for arm in arms}
    best = findings.best(facet)
    crowded = len(scored) > _MOST_NUMBERS
    numbered = [arm for arm in (best, *front, *([] if crowded else scored)) if arm and arm in scored]
    with styled(name):
        figure = Figure(figsize=(WIDTH, 3.9))
        beside = len(facet.stages) > 1
        left = figure.add_axes((0.07, 0.12, 0.56 if beside else 0.915, 0.86))
        panels = [(left, "Later loss", {arm: arm.later for arm in scored})]
        if beside:
            right = figure.add_axes((0.67, 0.12, 0.315, 0.86), sharey=left)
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
            loss_axis(axes, f"{_kept(facet)} loss" if axes is left else "")
            # Learned losses that barely differ must look alike beside retained ones that do.
            loss_axis(axes, label, "x", least=0 if axes is left else (max(kept) - min(kept)) / 2)
            if axes is left or not crowded:
                _number(axes, facet, {arm: across[arm] for arm in numbered}, best, below=crowded)
    caption = (
        f"Loss on {facet.retained} against loss on {facet.later}, after the last stage; down and to the left "
        f"is better. {_bars(facet)} Outlined marks, joined by steps, are the frontier: no other arm’s mean "
        "is better on both. A number beside a mark is its arm’s."
    )
    if best in scored:
        caption += " The ring is the best by validation loss."
    if beside:
        caption += " On the right are the same arms, by how well they had learned."
    legend = [(label, Look.number(index)) for index, label in enumerate(groups)]
    key = "; ".join(f"{number} is {arm.name}" for number, arm in enumerate(facet.arms, 1) if arm in numbered)
    return Drawing(name, f"{_kept(facet)} against later loss", caption, figure, legend, f"Arm {key}.")


def _groups(arms: list[Arm]) -> dict[str, list[Arm]]:
    """A colour for each of a few arms, or else for each value of the variable that matters most."""
    if len(arms) <= _MOST_GROUPS:
        return {arm.name: [arm] for arm in arms}
    variables = varying([arm.values for arm in arms])
    for variable in sorted(variables, key=lambda name: (name != "method", name != "mix")):
        groups: dict[str, list[Arm]] = {}
        for arm in arms:
            groups.setdefault(f"{variable}={spelled(arm.values.get(variable))}", []).append(arm)
        if len(groups) <= 2 * _MOST_GROUPS:
            return groups
    return {"every arm": arms}


def _point(axes: Axes, x: Mean, y: Mean, look: Look, outlined: bool, ringed: bool) -> None:
    if x.interval:
        axes.plot(x.interval, (y.value, y.value), color=look.colour, linewidth=0.9, alpha=0.55)
    if y.interval:
        axes.plot((x.value, x.value), y.interval, color=look.colour, linewidth=0.9, alpha=0.55)
    axes.plot(x.value, y.value, look.marker, color=look.colour, ms=6.5, mec=INK, mew=1.3 * outlined, zorder=3)
    if ringed:
        axes.plot(x.value, y.value, "o", color=INK, fillstyle="none", markersize=15, clip_on=False)


def _number(axes: Axes, facet: Facet, across: dict[Arm, Mean], best: Arm | None, below: bool) -> None:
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
