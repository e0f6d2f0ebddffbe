"""From the arms' results to the frontier and a recommendation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from keeptune.jobs.sweep.records import BASELINE, Arm, Change, Recommendation, gains
from keeptune.measure.significance import AnswerMetrics
from keeptune.measure.verdict import judge_budget
from keeptune.reporting.formats import METRICS, leading_probe, percent, undominated
from keeptune.runs.records import Result, Role, TaskScore, perplexity_change

# With no budget, the share of the best learning that a recommended arm must reach.
_ENOUGH_LEARNING = 0.95
_TIES_NAMED = 3


@dataclass(frozen=True)
class _Scored:
    arm: Arm
    learning: Change
    forgetting: Change

    def forgot_like(self, other: "_Scored") -> bool:
        return bool(self.arm.fell) == bool(other.arm.fell) and self.forgetting.overlaps(other.forgetting)

    def __str__(self) -> str:
        rise = percent(perplexity_change(self.forgetting.value))
        arm, metric = self.arm, self.learning.metric
        learned = (
            f"scored {arm.score:.0%} {METRICS[metric]}"
            if metric
            else f"learned {self.learning.value:.3f} nats a token"
        )
        spilled = "" if arm.spillover is None else f"spill-over {arm.spillover:.0%} and "
        return f"{arm.label} {learned}, with {spilled}perplexity {rise} on {self.forgetting.probe}"


def with_figures(arm: Arm, result: Result, limit: float | None, strict: bool) -> Arm:
    outcome, shares = None, AnswerMetrics.of(result)
    task, falls = result.task, shares.regressions(result.probes)
    if limit is not None:
        budget = judge_budget(result.probes, result.builtin, result.faults, limit, strict, shares)
        outcome = budget.outcome if budget.passed or strict else "over"
    return arm.model_copy(
        update={
            "learning": _estimate(result, "learn"),
            "forgetting": _estimate(result, "keep"),
            "budget": outcome,
            "task": _task_estimate(task) if task else None,
            "score": task.after if task else None,
            "spillover": result.spillover.after if result.spillover else None,
            "fell": [str(fall) for fall in falls],
            "worst_fall": falls[0].size if falls else 0.0,
            # A killed sweep cannot store the time that it had spent, but the checkpoint has the steps'.
            "seconds": max(arm.seconds, result.training.seconds if result.training else 0.0),
        }
    )


def with_frontier(arms: Sequence[Arm]) -> list[Arm]:
    scored = _scored(arms)
    marks = undominated([(one.learning.value, one.forgetting.value) for one in scored])
    best = {one.arm.name for one, mark in zip(scored, marks, strict=True) if mark}
    return [arm.model_copy(update={"frontier": arm.name in best}) for arm in arms]


def recommend(
    arms: Sequence[Arm], limit: float | None, strict: bool, command: Callable[[Arm], str]
) -> Recommendation | None:
    scored = _scored(arms)
    learners = [one for one in scored if one.learning.value > 0]
    if not learners:
        return None
    budget = "" if limit is None else f"the budget of {100 * limit:g}%"
    if limit is None:
        enough = _ENOUGH_LEARNING * max(one.learning.value for one in learners)
        eligible = [one for one in learners if one.learning.value >= enough]
        rule = f"Of the arms with at least {_ENOUGH_LEARNING:.0%} of the best learning, it forgot least."
    else:
        passing = {"within"} if strict else {"within", "inconclusive"}
        eligible = [one for one in learners if one.arm.budget in passing]
        rule = f"Of the arms within {budget}, it learned most."
    by_learning = bool(budget and eligible)
    if not eligible:
        rule = f"No arm both learned and stayed within {budget}. This one forgot least."

    def rank(one: _Scored) -> tuple[float, ...]:
        # An arm that answers everything with a label can leave perplexity as it was.
        learning, forgetting = -one.learning.value, (one.arm.worst_fall, one.forgetting.value)
        return (learning, *forgetting) if by_learning else (*forgetting, learning)

    pick, *others = sorted(eligible or learners, key=rank)
    ties = [
        one.arm
        for one in others
        if (one.learning.overlaps(pick.learning) if by_learning else one.forgot_like(pick))
    ]
    plain = [one for one in scored if one.arm.method == BASELINE]
    caveats = [
        f"In this arm, {'; '.join(pick.arm.fell)}." if pick.arm.fell else "",
        _ties(ties, "learning" if by_learning else "forgetting"),
        _unmeasured(arms),
        *_doubts(pick, plain),
        "The pick was made on the same probes that give its figures, with one seed, which flatters it. "
        "Confirm it on other rows.",
    ]
    return Recommendation(
        arm=pick.arm.name,
        reason=f"{rule} {pick}. {_against_plain(pick, plain, eligible, rank)}".strip(),
        ties=[arm.name for arm in ties],
        caveats=[caveat for caveat in caveats if caveat],
        within_budget=bool(eligible) if budget else None,
        command=command(pick.arm),
    )


def _against_plain(
    pick: _Scored,
    plain: list[_Scored],
    eligible: list[_Scored],
    rank: Callable[[_Scored], tuple[float, ...]],
) -> str:
    if pick in plain or not plain:
        return ""
    if qualified := [one for one in plain if one in eligible]:
        return f"The best plain arm by that rule: {min(qualified, key=rank)}."
    nearest = min(plain, key=lambda one: abs(one.learning.value - pick.learning.value))
    return f"No plain arm qualified; the nearest in learning: {nearest}."


def _ties(arms: list[Arm], measure: str) -> str:
    if not arms:
        return ""
    more = f" and {len(arms) - _TIES_NAMED} more" if len(arms) > _TIES_NAMED else ""
    named = "; ".join(arm.label for arm in arms[:_TIES_NAMED])
    return f"The intervals of {measure} cannot separate it from {named}{more}."


def _unmeasured(arms: Sequence[Arm]) -> str:
    missing = {arm.method for arm in arms} - {arm.method for arm in arms if arm.status == "done"}
    return f"It was not compared with {', '.join(sorted(missing))}: no arm finished." if missing else ""


def _doubts(pick: _Scored, plain: list[_Scored]) -> list[str]:
    doubts = []
    if len(plain) < 2:
        doubts.append("Plain training ran at fewer than two learning rates, so the baseline is weak.")
    if pick.learning.interval[0] <= 0:
        doubts.append("Its interval of learning includes zero, so it may have learned nothing.")
    if pick.arm.budget == "inconclusive":
        doubts.append("Its estimate is within the budget, but the evidence is inconclusive.")
    if thin := [one.probe for one in (pick.learning, pick.forgetting) if one.thin]:
        doubts.append(f"There is too little of {' and '.join(thin)} to trust the interval.")
    return doubts


def _scored(arms: Sequence[Arm]) -> list[_Scored]:
    learned = gains(arms)
    return [
        _Scored(arm, learned[arm.name], arm.forgetting) for arm in arms if arm.learning and arm.forgetting
    ]


def _task_estimate(task: TaskScore) -> Change:
    gain = task.after - task.before
    return Change(
        probe=task.probe, value=gain, interval=task.change_interval, thin=task.thin, metric=task.metric
    )


def _estimate(result: Result, role: Role) -> Change | None:
    if not (leading := leading_probe(result, role)):
        return None
    name, probe = leading
    sign = -1 if role == "learn" else 1
    low, high = sorted(sign * end for end in probe.change_interval)
    return Change(probe=name, value=sign * probe.change, interval=(low, high), thin=probe.thin)
