"""From the figures to a verdict, and to passing or failing a budget."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from keeptune.runs.records import (
    BEHAVIOURS,
    Accuracy,
    Behaviour,
    Budget,
    Fault,
    ProbeResult,
    TaskResult,
    Training,
    Verdict,
    perplexity_change,
)

# With no budget, the rise in perplexity above which the verdict is "forgot", and the highest that an
# interval may reach for "kept". The headline then names the bound that was measured.
_DEFAULT_TOLERANCE, _DEFAULT_BOUND = 0.05, 0.10
_BUILTIN_SET = "the built-in set"

Probes = Mapping[str, ProbeResult]
Shares = Mapping[str, Accuracy | None]  # by the words that name each in a sentence


def other_shares(behaviour: Behaviour | None, tasks: Mapping[str, TaskResult]) -> Shares:
    """What must not fall, beside the probes' accuracies and the share of reasoning."""
    passed = behaviour.passed if behaviour else {}
    return {f"the share of answers that {BEHAVIOURS[name]}": share for name, share in passed.items()} | {
        f"accuracy on the task {name}": task.accuracy for name, task in tasks.items() if not task.group
    }


def judge_budget(
    probes: Probes,
    builtin: ProbeResult | None,
    faults: Sequence[Fault],
    limit: float,
    strict: bool,
    reasoning: Accuracy | None = None,
    shares: Shares | None = None,
) -> Budget:
    over = falls(probes, reasoning, shares)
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
    reasoning: Accuracy | None = None,
    shares: Shares | None = None,
) -> Verdict:
    tolerance, bound = (_DEFAULT_TOLERANCE, _DEFAULT_BOUND) if limit is None else (limit, limit)
    highest = max((probe.change_interval[1] for probe in _gates(probes, builtin).values()), default=0)
    within = max(0.1, math.ceil(1000 * perplexity_change(highest)) / 10)
    learning, learned = _learning(probes, training)
    retention, lost = _retention(probes, builtin, falls(probes, reasoning, shares), tolerance, bound)
    new = {
        "learned": "It learned the new data",
        "not learned": "It did not learn the new data",
        "inconclusive": "The evidence of learning is too thin",
        "unmeasured": "Learning was not measured",
    }[learning]
    old = {
        "kept": f"it kept what it knew, to within {within:g}% in perplexity",
        "forgot": "it forgot some of what it knew",
        "inconclusive": "the evidence is too thin for a verdict on forgetting",
        "unmeasured": "forgetting was not measured",
    }[retention]
    mixed = (learning == "learned") != (retention == "kept") and {learning, retention} != {"unmeasured"}
    headline = f"{new}, {'but' if mixed else 'and'} {old}."
    advice = _advice(learning, retention, training)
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


def falls(probes: Probes, reasoning: Accuracy | None, others: Shares | None) -> list[str]:
    shares = {f"accuracy on {name}": probe.accuracy for name, probe in probes.items() if probe.role == "keep"}
    return [
        f"{what} fell from {share.before:.0%} to {share.after:.0%} (p = {share.p_value:.2g})"
        for what, share in {
            **shares,
            "the share of answers with reasoning": reasoning,
            **(others or {}),
        }.items()
        if share and share.fell
    ]


def _size(probe: ProbeResult) -> str:
    return f"rows {probe.items}, tokens {probe.tokens}"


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
    probes: Probes, builtin: ProbeResult | None, falls: list[str], tolerance: float, bound: float
) -> tuple[str, str]:
    gates = _gates(probes, builtin)
    if not gates:
        return "unmeasured", "Not measured."
    changes = ", ".join(f"{probe.perplexity_change:+.1%} on {name}" for name, probe in gates.items())
    sentences = [f"Perplexity {changes}."]
    parts = {name: probe for name, probe in probes.items() if probe.builtin and probe.change_interval[0] > 0}
    if parts:
        name, worst = max(parts.items(), key=lambda entry: entry[1].change)
        sentences.append(f"Of that set, {name} lost most ({worst.perplexity_change:+.1%}).")
    sentences += [f"{fall[0].upper()}{fall[1:]}." for fall in falls]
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


def _advice(learning: str, retention: str, training: Training | None) -> str:
    if retention == "unmeasured":
        return "Before you rely on it, run `keeptune check` with an --eval-keep file."
    if retention == "forgot":
        if training is None:
            return "Mend it with `keeptune repair`, or tune it again with `keeptune tune`, which protects it."
        if not {"anchor", "durable"} & set(training.methods):
            return "Run again with --method anchor, the default, which protects what the model knew."
        return f"Run again with --budget 2%, which steers the protection, or with --lr {training.lr / 2:.2g}."
    if learning == "not learned":
        return "Preview the rows with `keeptune data`, then try another --lr, or more data."
    if retention == "inconclusive":
        return (
            "Measure more: give larger --eval-keep files and raise --probe-tokens. The built-in set "
            "cannot grow; if it is the one in doubt, forget less, with a lower --lr."
        )
    if learning != "learned":
        return "Measure learning on more rows with --eval-learn: a model that learns nothing forgets nothing."
    return "Use the model. To watch something that you depend on, measure it with --eval-keep FILE."
