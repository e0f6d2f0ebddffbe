"""What a study found, in sentences. They are plain ASCII but for the user's names."""

from itertools import compress

from keeptune.errors import listed
from keeptune.jobs.inspect.records import FIGURES
from keeptune.jobs.study.analysis import (
    FEWEST_ARMS,
    LEARNED,
    MATCHED_WITHIN,
    RETAINED,
    ArmSummary,
    Correlation,
    Facet,
    Match,
    Mean,
    Predictor,
    Quality,
    difference,
    matched,
    names,
    ranked,
    retained_loss,
)
from keeptune.jobs.study.records import StudyResult
from keeptune.reporting.formats import bracketed, count, undominated

_SIGNIFICANCE = 0.05
_MOST_IN_A_HEADLINE = 3
_LABELS = {LEARNED: "Learned loss", RETAINED: "Retained loss", **FIGURES}


def label(figure: str) -> str:
    return _LABELS.get(figure, figure)


def number(mean: Mean, form: str = ".3f") -> str:
    if mean.known:
        return format(mean.value, form)
    return "diverged" if mean.seeds else "n/a"


def p_value(correlation: Correlation) -> str:
    return "p < 0.001" if correlation.p_value < 0.001 else f"p = {correlation.p_value:.2g}"


def on_frontier(facet: Facet) -> list[ArmSummary]:
    """The arms that no other beats on both retained and later loss, from the lowest later loss."""
    scored = [arm for arm in facet.arms if arm.retained.known and arm.later.known]
    if len(scored) < 2 or facet.later == facet.retained:
        return []
    marks = undominated([(-arm.retained.value, arm.later.value) for arm in scored])
    return sorted(compress(scored, marks), key=lambda arm: arm.later.value)


def headline(facets: list[Facet]) -> str:
    if not facets:
        return "No run has finished."
    if len(facets) == 1:
        return verdict(facets[0])
    picks = [(facet, best(facet)) for facet in facets]
    named = [f"{arm.name} on {title(facet, facets)}" for facet, arm in picks if arm]
    if len(named) == len(facets) <= _MOST_IN_A_HEADLINE:
        return f"Best by validation loss: {'; '.join(named)}."
    return f"The arms fall into {len(facets)} groups with different probes, and each is reported by itself."


def title(facet: Facet, facets: list[Facet]) -> str:
    alike = sum(other.retained == facet.retained for other in facets)
    return facet.retained if alike == 1 else f"{facet.retained}, then {facet.later}"


def best(facet: Facet) -> ArmSummary | None:
    order = ranked(facet.arms)
    return order[0] if len(order) > 1 else None


def baseline(facet: Facet, arm: ArmSummary) -> ArmSummary:
    """What the best arm is set against: itself without mixing, or the plan's first arm, or the runner-up."""
    others = [other for other in ranked(facet.arms) if other is not arm]
    unmixed = arm.values | {"mix": 0}
    twins = [other for other in others if other.values == unmixed]
    return (twins or [other for other in others if other is facet.arms[0]] or others)[0]


def verdict(facet: Facet) -> str:
    arm = best(facet)
    if not arm:
        return _without_a_choice(facet)
    other = baseline(facet, arm)
    gap = difference(arm, other, retained_loss)
    ours, theirs = number(arm.retained), number(other.retained)
    losses = f"a loss of {ours}, against {theirs} with {names([arm.values, other.values])[1]}"
    claim = f"{arm.name} {'retains' if len(facet.stages) > 1 else 'learns'} {facet.retained} best: {losses}."
    if gap.sign < 0:
        return claim
    if gap.seeds == 1 and gap.value < 0:
        return f"On one seed, {claim}"
    return f"No clear winner on {facet.retained}: {arm.name} ends at {losses}."


def _without_a_choice(facet: Facet) -> str:
    scored = [arm for arm in facet.arms if arm.retained.known]
    if not scored:
        return f"No arm ended with a finite loss on {facet.retained}."
    if len(scored) > 1:
        losses = [arm.retained.value for arm in scored]
        return f"The arms end with losses from {min(losses):.3f} to {max(losses):.3f} on {facet.retained}."
    learned, retained = number(scored[0].learned), number(scored[0].retained)
    if len(facet.stages) == 1:
        return f"The loss on {facet.retained} is {learned} after the only stage."
    return f"The loss on {facet.retained} is {learned} once taught, and {retained} after the last stage."


def support(facet: Facet) -> str:
    """What the verdict rests on, and what the best arm paid for it."""
    arm = best(facet)
    if not arm:
        several = sum(each.retained.known for each in facet.arms) > 1
        return "No arm is named best: that takes a validation loss to choose by." if several else ""
    other = baseline(facet, arm)
    gap = difference(arm, other, retained_loss)
    parts = ["The arm was chosen by validation loss; the figures are test losses."]
    if gap.interval:
        parts.append(f"The gap is {gap.value:+.3f} {bracketed(gap.interval)}, paired over {gap.seeds} seeds.")
    if len(facet.stages) > 1:
        parts.append(
            f"Just after teaching, the two stood at {number(arm.learned)} and {number(other.learned)}."
        )
    if facet.later != facet.retained:
        parts.append(f"On {facet.later} they end at {number(arm.later)} and {number(other.later)}.")
    if (fair := ranked(matched(facet.arms))) and fair[0] is not arm:
        parts.append(
            f"Of the arms within {MATCHED_WITHIN} nats of the lowest loss on {facet.later}, {fair[0].name} "
            f"retains best: {number(fair[0].retained)}, with {number(fair[0].later)} there."
        )
    second = ranked(facet.arms)[1]
    lead = difference(arm, second, retained_loss)
    if second is not other and (lead.value >= 0 or (lead.interval and not lead.sign)):
        parts.append(f"Its lead over {second.name} ({number(second.retained)}) may be chance.")
    return " ".join(parts)


def notes(result: StudyResult, facets: list[Facet]) -> list[str]:
    arms = [arm for facet in facets for arm in facet.arms]
    seeds = {frozenset(run.seed for run in arm.runs) for arm in arms}
    found = []
    if result.unfinished:
        found.append(f"Not finished: {count(result.unfinished, 'run')}. The same command resumes.")
    if seeds and max(map(len, seeds)) == 1:
        found.append("With one seed there are no intervals, and a small difference may be chance.")
    elif len(seeds) > 1:
        found.append("The arms do not all have the same seeds. One with a single seed has no interval.")
    if diverged := [arm.name for arm in arms if arm.retained.seeds and not arm.retained.known]:
        found.append(f"Diverged on some seed, so neither ranked nor given a mean: {'; '.join(diverged)}.")
    return found


def prediction(facet: Facet, predictors: list[Predictor]) -> str:
    learned, *figures = predictors
    if len(facet.stages) == 1:
        return "With one stage nothing is trained afterwards, so there is no retention to predict."
    if learned.arms < FEWEST_ARMS:
        return f"Too few arms to say what predicts retention: {learned.arms}, and it takes {FEWEST_ARMS}."
    tried = [figure for figure in figures if figure.correlation]
    if not (tried and (found := tried[0].correlation)):
        why = f"No figure varies over {FEWEST_ARMS} inspected arms." if figures else "No arm was inspected."
        if not (own := learned.correlation):
            return why
        return f"{why} Learned loss's rank correlation with retained loss is {own.rho:+.2f} ({p_value(own)})."
    top = tried[0]
    parts = [
        f"Of {count(len(tried), 'figure')}, the one that follows retained loss most closely is "
        f"{_inside(top.name)}: a rank correlation of {found.rho:+.2f} over {top.arms} arms, {p_value(found)}."
    ]
    if found.p_value * len(tried) >= _SIGNIFICANCE:
        parts.append("Allowing for the number of figures tried, that could be chance.")
    if top.reference:
        parts.append(f"On the same arms, learned loss gives {top.reference.rho:+.2f}.")
    return " ".join(parts)


def answer(match: Match, quality: Quality) -> str:
    """Whether ReLoRA's changes have more of a quality than LoRA's, figure by figure."""
    contrasts = [contrast for contrast in match.contrasts if contrast.quality == quality]
    question = f"whether ReLoRA's changes are more {quality} than LoRA's"
    if not any(contrast.difference.interval for contrast in contrasts):
        single = any(contrast.difference.known for contrast in contrasts)
        why = "there is one seed" if single else "no seed has the figures in both arms"
        return f"Cannot tell {question}: {why if contrasts else 'no stage follows'}."
    more, less, unsure = (
        listed([_inside(each.name) for each in contrasts if each.verdict == side], None, joint)
        for side, joint in ((1, "and"), (-1, "and"), (0, "or"))
    )
    if not (more or less):
        return f"Cannot tell {question}: no interval excludes zero."
    sentence = f"ReLoRA's changes are {'more' if more else 'less'} {quality} than LoRA's by {more or less}"
    if more and less:
        sentence += f", but less so by {less}"
    if quality == "stable":
        sentence = f"Under the last stage, {sentence}"
    return f"{sentence}; cannot tell by {unsure}." if unsure else f"{sentence}."


def entrants(match: Match) -> str:
    """Which arms were compared, how they were chosen, and what else sets them apart."""
    sides = []
    for side, arm, tried in zip(("ReLoRA", "LoRA"), (match.relora, match.lora), match.tried, strict=True):
        how = f"best of {tried} by validation" if ranked([arm]) else f"first of {tried}: none can be ranked"
        sides.append(f"{side} is {arm.name}{f' ({how})' if tried > 1 else ''}.")
    ours, theirs = match.relora.runs[0].taught, match.lora.runs[0].taught
    if ours.lora != theirs.lora:
        sides.append(f"Their ranks differ too: {ours.lora} and {theirs.lora}.")
    if stacked := [method for method in ours.methods if method not in ("relora", "plain")]:
        sides.append(f"Only the ReLoRA arm has {listed(stacked, None)}, which may be the cause.")
    return " ".join(sides)


def _inside(figure: str) -> str:
    """Its label within a sentence, where only an abbreviation keeps its capital."""
    text = label(figure)
    return text[0].lower() + text[1:] if text[1:2].islower() else text
