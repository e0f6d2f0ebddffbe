"""From the figures to a verdict, and to passing or failing a budget."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from keeptune.measure.falls import SPILLOVER, Fall, Shares, p_text
from keeptune.runs.records import (
    Budget,
    Fault,
    ProbeResult,
    TaskScore,
    Training,
    Verdict,
    perplexity_change,
)

# With no budget, the rise in perplexity above which the verdict is "forgot", and the highest that an
# interval may reach for "kept". The headline then names the bound that was measured.
_DEFAULT_TOLERANCE, _DEFAULT_BOUND = 0.05, 0.10
_BUILTIN_SET = "the built-in set"
_PARTLY, _WELL = 0.5, 0.9  # shares of the task's rows that are exactly right
_NO_SHARES = Shares()

Probes = Mapping[str, ProbeResult]


def judge_budget(
    probes: Probes,
    builtin: ProbeResult | None,
    faults: Sequence[Fault],
    limit: float,
    strict: bool,
    shares: Shares = _NO_SHARES,
) -> Budget:
    over = [str(fall) for fall in shares.falls(probes)]
    unsure = []
    if _inert(faults):
        over.append("the adapter changes nothing, so these figures say nothing about the fine-tune")
    for name, probe in _gates(probes, builtin).items():
        rise, most = probe.perplexity_change, perplexity_change(probe.change_interval[1])
        if rise > limit:
            over.append(f"perplexity on {name} rose by {rise:.1%}")
        elif most > limit:
            unsure.append(f"perplexity on {name} changed by {rise:+.1%}, but may have risen by {most:.1%}")
        elif probe.thin:
            unsure.append(f"{name} is too small to judge: {_size(probe)}")
    outcome: Literal["over", "inconclusive", "within"] = (
        "over" if over else "inconclusive" if unsure else "within"
    )
    return Budget(
        limit=limit, outcome=outcome, passed=not over and not (strict and unsure), reasons=over + unsure
    )


def judge(
    probes: Probes,
    builtin: ProbeResult | None,
    faults: Sequence[Fault],
    limit: float | None,
    training: Training | None,
    shares: Shares = _NO_SHARES,
) -> Verdict:
    tolerance, bound = (_DEFAULT_TOLERANCE, _DEFAULT_BOUND) if limit is None else (limit, limit)
    highest = max((probe.change_interval[1] for probe in _gates(probes, builtin).values()), default=0)
    within = max(0.1, math.ceil(1000 * perplexity_change(highest)) / 10)
    task, falls = shares.task, shares.falls(probes)
    learning, learned = _task_learning(task, probes[task.probe]) if task else _learning(probes, training)
    retention, lost = _retention(probes, builtin, shares, tolerance, bound)
    partly = task and task.metric == "exact" and task.after < _PARTLY
    new = {
        "learned": f"It learned {'some of ' if partly else ''}the new data",
        "not learned": "It did not learn the new data",
        "inconclusive": "The evidence of learning is too thin",
        "unmeasured": "Learning was not measured",
    }[learning]
    old = {
        "kept": f"it kept what it knew, to within {within:g}% in perplexity{_also_kept(shares)}",
        "forgot": "it now gives the job's kind of answer to unrelated prompts"
        if falls and falls[0].what == SPILLOVER
        else "it forgot some of what it knew",
        "inconclusive": "the evidence is too thin for a verdict on forgetting",
        "unmeasured": "forgetting was not measured",
    }[retention]
    mixed = (learning == "learned") != (retention == "kept") and {learning, retention} != {"unmeasured"}
    headline = f"{new}, {'but' if mixed else 'and'} {old}."
    advice = _cure(falls, limit, training) if retention == "forgot" else _advice(learning, retention, task)
    if any(fault.kind == "unchanged" for fault in faults):
        retention = "inconclusive" if _inert(faults) else retention
        headline = "The two models score exactly alike: nothing was learned, so nothing could be forgotten."
        advice = "Make sure that these are the weights that the fine-tune produced."
    elif retention == "forgot" and any(
        fault.kind in ("adapter", "tokenizer", "template") for fault in faults
    ):
        advice = "Rule out the pipeline faults first: they can pass for forgetting. " + advice
    return Verdict.model_validate(
        {"learning": learning, "retention": retention, "headline": headline}
        | {"learned": learned, "lost": lost, "advice": advice}
    )


def _inert(faults: Sequence[Fault]) -> bool:
    kinds = {fault.kind for fault in faults}
    return {"adapter", "unchanged"} <= kinds


def _gates(probes: Probes, builtin: ProbeResult | None) -> dict[str, ProbeResult]:
    """What perplexity is judged on: each keep file, and the built-in set as a whole."""
    gates = {name: probe for name, probe in probes.items() if probe.role == "keep" and not probe.builtin}
    return gates | ({_BUILTIN_SET: builtin} if builtin else {})


def _also_kept(shares: Shares) -> str:
    if not (shares.behaviour and shares.behaviour.passed):
        return ""
    return f", with no significant {'spill-over or ' if shares.spillover else ''}loss of behaviour"


def _size(probe: ProbeResult) -> str:
    return f"rows {probe.items}, tokens {probe.tokens}"


def _task_learning(task: TaskScore, probe: ProbeResult) -> tuple[str, str]:
    """Most of a fall in loss can be the answers' format, so it is the answers that are judged."""
    loss = f"Loss went from {probe.loss_before:.3f} to {probe.loss_after:.3f}."
    if task.p_value is not None:
        old, new = (round(share * task.items) for share in (task.before, task.after))
        scored = (
            f"{new:,} of {task.items:,} answers on {task.probe} are exactly right, against {old:,} before"
        )
        sentence = f"{scored} ({p_text(task.p_value)}). {loss}"
    else:
        low, high = task.change_interval
        sentence = (
            f"F1 of {task.items:,} answers on {task.probe} went from {task.before:.0%} to {task.after:.0%}, "
            f"a change of {100 * low:+.0f} to {100 * high:+.0f} points. {loss}"
        )
    rose = task.after > task.before
    if (fields := task.all_fields) and not (task.before or task.after):
        # One field of free text leaves no answer exactly right.
        sentence += f" Fields that are right went from {fields.before:.0%} to {fields.after:.0%}."
        if fields.after > fields.before:
            return "learned" if probe.improved and not task.thin else "inconclusive", sentence
    if task.significant:
        return "learned" if rose else "not learned", sentence
    if task.thin:
        return "inconclusive", f"{sentence} Too few rows to judge by."
    if task.metric == "exact":
        # A model that had every row right could not show that it learned.
        return "inconclusive" if rose or task.before == 1 else "not learned", sentence
    # Free text has many right wordings, so F1 is noisy, and a clear fall of loss may confirm its rise.
    if rose and probe.improved:
        return "learned", sentence
    return "inconclusive" if rose or probe.improved else "not learned", sentence


def _learning(probes: Probes, training: Training | None) -> tuple[str, str]:
    found = [(name, probe) for name, probe in probes.items() if probe.role == "learn"]
    if not found:
        cure = "Give --eval-learn FILE, with rows like those that it was tuned on."
        return "unmeasured", f"Not measured. {cure if probes or not training else '--probe-tokens is 0.'}"
    name, probe = found[0]
    sentence = (
        f"Loss on {name} went from {probe.loss_before:.3f} to {probe.loss_after:.3f} "
        f"(perplexity {probe.perplexity_change:+.1%})."
    )
    # Where a row is one target, as a label is, the loss can fall far with no row coming right.
    if probe.accuracy and probe.tokens == probe.items:
        sentence += f" Accuracy went from {probe.accuracy.before:.0%} to {probe.accuracy.after:.0%}."
        if not probe.thin and not probe.accuracy.after:
            return "not learned", sentence
    if probe.thin:
        return "inconclusive", f"{sentence} Too little to judge by: {_size(probe)}."
    if probe.change_interval[1] < 0:
        return "learned", sentence
    return "inconclusive" if probe.change < 0 else "not learned", sentence


def _retention(
    probes: Probes, builtin: ProbeResult | None, shares: Shares, tolerance: float, bound: float
) -> tuple[str, str]:
    gates = _gates(probes, builtin)
    if not gates:
        return "unmeasured", "Not measured."
    changes = ", ".join(f"{probe.perplexity_change:+.1%} on {name}" for name, probe in gates.items())
    falls = [str(fall) for fall in shares.falls(probes)]
    sentences = [f"{fall[0].upper()}{fall[1:]}." for fall in falls]
    if (spill := shares.spillover) and not spill.rose:
        sentences.append(f"Spill-over went from {spill.before:.0%} to {spill.after:.0%}.")
    sentences.append(f"Perplexity {changes}.")
    parts = {name: probe for name, probe in probes.items() if probe.builtin and probe.change_interval[0] > 0}
    if parts:
        name, worst = max(parts.items(), key=lambda entry: entry[1].change)
        sentences.append(f"Of that set, {name} lost most ({worst.perplexity_change:+.1%}).")
    sentences += [
        f"Too little of {name} to judge by: {_size(probe)}." for name, probe in gates.items() if probe.thin
    ]

    def forgot(probe: ProbeResult) -> bool:
        return not probe.thin and probe.perplexity_change > tolerance and probe.change_interval[0] > 0

    def kept(probe: ProbeResult) -> bool:
        return not probe.thin and perplexity_change(probe.change_interval[1]) <= bound

    if falls or any(map(forgot, gates.values())):
        return "forgot", " ".join(sentences)
    return "kept" if all(map(kept, gates.values())) else "inconclusive", " ".join(sentences)


def _cure(falls: Sequence[Fall], limit: float | None, training: Training | None) -> str:
    """For a model that forgot."""
    conduct = any(fall.of_conduct for fall in falls)
    if training is None:
        return "Mend it with `keeptune repair`, or tune it again with `keeptune tune`, which protects it."
    if not {"anchor", "durable"} & set(training.methods):
        protected = "how the model answers other prompts" if conduct else "what the model knew"
        return f"Run again with --method anchor, the default, which protects {protected}."
    if conduct:
        # A lower rate is no cure here: it loses the task before it saves the behaviour.
        stronger = "a higher strength under [methods.anchor] in --config"
        steered = "--budget 2%, which steers by behaviours and spill-over, or with " if limit is None else ""
        return f"Run again with {steered}{stronger}."
    steered = "--budget 2%, which steers the protection, or with " if limit is None else ""
    lost = " Rows like the lost ones can be protected with --anchor-data." if falls else ""
    return f"Run again with {steered}--lr {training.lr / 2:.2g}.{lost}"


def _advice(learning: str, retention: str, task: TaskScore | None) -> str:
    if retention == "unmeasured":
        return "Before you rely on it, run `keeptune check` with an --eval-keep file."
    more = "train for more --epochs, or on more rows like them"
    if learning == "not learned" and task:
        return f"Read the wrong answers. If the expected ones are sound, {more}."
    if learning == "not learned":
        return "Preview the rows with `keeptune data`, then try another --lr, or more data."
    if learning == "learned" and task and task.metric == "exact" and task.after < _WELL:
        return f"Read the rows that are still wrong. To get them right, {more}."
    if retention == "inconclusive":
        return (
            "Measure more: give larger --eval-keep files and raise --probe-tokens. The built-in set "
            "cannot grow; if it is the one in doubt, forget less, with a lower --lr."
        )
    if learning != "learned":
        return "Measure learning on more rows with --eval-learn: a model that learns nothing forgets nothing."
    return "Use the model. To watch something that you depend on, measure it with --eval-keep FILE."
