"""From the figures to a verdict, and to passing or failing a budget."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from keeptune.measure.significance import SPILLOVER, AnswerMetrics, Gate, Regression, gates_of, p_text
from keeptune.runs.records import (
    Budget,
    Fault,
    Margins,
    ProbeResult,
    TaskScore,
    Training,
    Verdict,
    perplexity_change,
)

# With no budget, the rise in perplexity above which the verdict is "forgot", and the highest that an
# interval may reach for "kept". The headline then names the bound that was measured.
_DEFAULT_TOLERANCE, _DEFAULT_BOUND = 0.05, 0.10
_PARTLY, _WELL = 0.5, 0.9  # shares of the task's rows that are exactly right
_CHOSEN_TOLERANCE = 0.25  # DPO nearly always raises the chosen answers' perplexity somewhat
_NO_METRICS = AnswerMetrics()

Probes = Mapping[str, ProbeResult]


def judge_budget(
    probes: Probes,
    builtin: ProbeResult | None,
    faults: Sequence[Fault],
    limit: float,
    strict: bool,
    metrics: AnswerMetrics = _NO_METRICS,
) -> Budget:
    over = [f"it is broken as it would be served. {fault.message}" for fault in faults if fault.harmful]
    over += map(str, metrics.regressions(probes))
    if _adapter_is_inert(faults):
        over.append("the adapter changes nothing, so these figures say nothing about the fine-tune")
    gates = gates_of(probes, builtin)
    gaps, unsure = [_unmeasured_rows(gate) for gate in gates if gate.incomplete], []
    for gate in gates:
        name, probe = gate.name, gate.probe
        rise, most = probe.perplexity_change, perplexity_change(probe.change_interval[1])
        if gate.over(limit):
            over.append(f"perplexity on {name} rose by {rise:.1%}")
        elif not gate.counts(limit):
            continue
        elif max(rise, most) > limit:
            unsure.append(f"perplexity on {name} changed by {rise:+.1%}, but may have risen by {most:.1%}")
        elif probe.thin:
            unsure.append(f"{name} is too small to judge: {_size(probe)}")
        elif probe.read_to:
            unsure.append(f"{name} was read to token {probe.read_to:,}; raise --probe-tokens to read more")
    unsure += [
        f"lm-eval marks no answer of {name} right or wrong, so it is not judged"
        for name, task in metrics.lm_eval.items()
        if not (task.accuracy or task.group)
    ]
    outcome: Literal["over", "inconclusive", "within"]
    outcome = "over" if over else "inconclusive" if gaps or unsure else "within"
    passed = not (over or gaps or (strict and unsure))
    return Budget(limit=limit, outcome=outcome, passed=passed, reasons=over + gaps + unsure)


def judge(
    probes: Probes,
    builtin: ProbeResult | None,
    faults: Sequence[Fault],
    limit: float | None,
    training: Training | None,
    metrics: AnswerMetrics = _NO_METRICS,
) -> Verdict:
    tolerance, bound = (_DEFAULT_TOLERANCE, _DEFAULT_BOUND) if limit is None else (limit, limit)
    gates = gates_of(probes, builtin)
    task, falls = metrics.task, metrics.regressions(probes)
    learning, learned = _task_learning(task, probes[task.probe]) if task else _learning(probes, training)
    retention, lost = _retention(gates, probes, metrics, tolerance, bound)
    paired = task and task.margins
    partly = task and (not task.significant if paired else task.metric == "exact" and task.after < _PARTLY)
    taught = "the preferences" if paired else "the new data"
    new = {
        "learned": f"It learned {'some of ' if partly else ''}{taught}",
        "not learned": f"It did not learn {taught}",
        "inconclusive": "The evidence of learning is too thin",
        "unmeasured": "Learning was not measured",
    }[learning]
    old = {
        "kept": f"it kept what it knew, {_within(gates)}{_also_kept(metrics)}",
        "forgot": "it now gives the job's kind of answer to unrelated prompts"
        if _is_mostly_spillover(falls, gates, tolerance)
        else "it forgot some of what it knew",
        "inconclusive": "the evidence is too thin for a verdict on forgetting",
        "unmeasured": "forgetting was not measured",
    }[retention]
    mixed = (learning == "learned") != (retention == "kept") and {learning, retention} != {"unmeasured"}
    headline = f"{new}, {'but' if mixed else 'and'} {old}."
    advice = _advice(learning, retention, task)
    if task and paired:
        advice = _advice_on_pairs(learning, task, probes[task.probe], training) or advice
    if retention == "forgot":
        advice = _advice_on_forgetting(falls, limit, training)
    kinds = {fault.kind for fault in faults}
    if any(fault.harmful for fault in faults):
        retention, headline = "forgot", "The tuned model is broken as it would be served."
        lost = f"The fault is not in the weights, and the figures may not show it. {lost}"
        advice = "Fix the fault in the model's files, and check it again."
    elif retention == "inconclusive" and any(gate.incomplete for gate in gates):
        advice = "Fix the rows that could not be measured, which the warnings list, or raise --max-length."
    elif "unchanged" in kinds:
        retention = "inconclusive" if _adapter_is_inert(faults) else retention
        headline = "The two models score exactly alike: nothing was learned, so nothing could be forgotten."
        advice = "Make sure that these are the weights that the fine-tune produced."
    elif retention == "forgot" and kinds & {"adapter", "tokenizer", "template"}:
        advice = "Rule out the pipeline faults first: they can pass for forgetting. " + advice
    return Verdict.model_validate(
        {"learning": learning, "retention": retention, "headline": headline}
        | {"learned": learned, "lost": lost, "advice": advice}
    )


def _is_mostly_spillover(falls: Sequence[Regression], gates: Sequence[Gate], tolerance: float) -> bool:
    """A rise of perplexity is weighed as the share of their probability that the true tokens lost."""
    rise = max((gate.probe.change for gate in gates if gate.forgot(tolerance)), default=0)
    return bool(falls) and falls[0].what == SPILLOVER and falls[0].size >= -math.expm1(-rise)


def _adapter_is_inert(faults: Sequence[Fault]) -> bool:
    return {"adapter", "unchanged"} <= {fault.kind for fault in faults}


def _within(gates: Sequence[Gate]) -> str:
    """The bound that was measured, with any built-in probe that clearly rose by more."""
    highest = max((gate.probe.change_interval[1] for gate in gates if not gate.part), default=0)
    words = f"to within {max(0.1, math.ceil(1000 * perplexity_change(highest)) / 10):g}% in perplexity"
    if read_to := min((gate.probe.read_to for gate in gates if gate.probe.read_to), default=None):
        words += f" as far as token {read_to:,}"
    beyond = [gate for gate in gates if gate.probe.change > max(highest, 0.001) and gate.clearly_above(0)]
    if worst := max(beyond, key=lambda gate: gate.probe.change, default=None):
        words += f" (but {worst.probe.perplexity_change:+.1%} on {worst.name})"
    return words


def _unmeasured_rows(gate: Gate) -> str:
    return f"{gate.probe.skipped:.0%} of the rows of {gate.name} could not be measured"


def _also_kept(metrics: AnswerMetrics) -> str:
    if not (metrics.behaviour and metrics.behaviour.passed):
        return ""
    return f", with no significant {'spill-over or ' if metrics.spillover else ''}loss of behaviour"


def _size(probe: ProbeResult) -> str:
    return f"rows {probe.items}, tokens {probe.tokens}"


def _task_learning(task: TaskScore, probe: ProbeResult) -> tuple[str, str]:
    """Most of a fall in loss can be the answers' format, so it is the answers that are judged."""
    if task.margins:
        return _preference_learning(task, task.margins, probe)
    loss = f"Loss went from {probe.loss_before:.3f} to {probe.loss_after:.3f}."
    if task.p_value is not None:
        old, new = (round(share * task.items) for share in (task.before, task.after))
        scored = f"{new:,} of {task.items:,} answers on {task.probe} are exactly right"
        sentence = f"{scored}, against {old:,} before ({p_text(task.p_value)}). {loss}"
    else:
        low, high = task.change_interval
        sentence = (
            f"F1 of {task.items:,} answers on {task.probe} went from {task.before:.0%} to {task.after:.0%}, "
            f"a change of {100 * low:+.0f} to {100 * high:+.0f} points. {loss}"
        )
    rose = task.after > task.before
    if (fields := task.all_fields) and not (task.before or task.significant):
        # One field of free text leaves hardly any answer exactly right.
        sentence += f" Fields that are right went from {fields.before:.0%} to {fields.after:.0%}."
        if fields.after > max(fields.before, task.after):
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


def _preference_learning(task: TaskScore, margins: Margins, probe: ProbeResult) -> tuple[str, str]:
    """Of two long answers the shorter is nearly always the likelier, so a wider margin is learning too."""
    assert task.p_value is not None
    old, new = (round(share * task.items) for share in (task.before, task.after))
    sentence = (
        f"It prefers the chosen answer in {new:,} of {task.items:,} pairs of {task.probe}, against {old:,} "
        f"before ({p_text(task.p_value)}), and moved towards it in {margins.widened:.0%} "
        f"({p_text(margins.p_value)})."
    )
    if probe.worsened:
        sentence += f" The chosen answers lost probability: perplexity {probe.perplexity_change:+.1%}."
    if task.significant:
        return "learned" if task.after > task.before else "not learned", sentence
    if task.thin:
        return "inconclusive", f"{sentence} Too few pairs to judge by."
    if margins.grew and task.after >= task.before:
        return "learned", sentence
    return "inconclusive" if task.after > task.before or margins.widened > 0.5 else "not learned", sentence


def _advice_on_pairs(learning: str, task: TaskScore, probe: ProbeResult, training: Training | None) -> str:
    if learning == "not learned":
        return "Read the pairs that it ranks wrongly. If they are sound, train for more --epochs, or on more."
    if probe.worsened and probe.perplexity_change > _CHOSEN_TOLERANCE:
        weight = f"--sft-weight {max(0.2, 2 * training.sft_weight if training else 0):g}"
        return (
            "Read its answers before you use it: what the chosen ones lost may have gone to worse ones. "
            f"`keeptune tune` with {weight} holds them up."
        )
    if learning == "learned" and not task.significant:
        return "The gain in pairs ranked right could be chance. Give more as --eval-learn, or raise --epochs."
    return ""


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
    gates: Sequence[Gate], probes: Probes, metrics: AnswerMetrics, tolerance: float, bound: float
) -> tuple[str, str]:
    wholes = [gate for gate in gates if not gate.part]
    if not wholes:
        return "unmeasured", "Not measured."
    falls, possible = metrics.regressions(probes), metrics.possible_falls(probes)
    found = [
        *map(str, falls),
        *(f"{fall}, which may be chance among so many tests" for fall in possible),
    ]
    sentences = [f"{fall[0].upper()}{fall[1:]}." for fall in found]
    spill = metrics.spillover
    if spill and spill.after > spill.before and all(fall.what != SPILLOVER for fall in (*falls, *possible)):
        sentences.append(f"Spill-over went from {spill.before:.0%} to {spill.after:.0%}.")
    changes = ", ".join(f"{gate.probe.perplexity_change:+z.1%} on {gate.name}" for gate in wholes)
    sentences.append(f"Perplexity {changes}.")
    worst = max((gate for gate in gates if gate.part), key=lambda gate: gate.probe.change, default=None)
    if worst and round(worst.probe.perplexity_change, 3) > 0:
        chance = "" if worst.clearly_above(0) else ", which may be chance"
        sentences.append(
            f"Of that set, {worst.name} lost most ({worst.probe.perplexity_change:+.1%}){chance}."
        )
    sentences += [
        f"Too little of {gate.name} to judge by: {_size(gate.probe)}." for gate in wholes if gate.probe.thin
    ]
    sentences += [f"{_unmeasured_rows(gate)}." for gate in wholes if gate.incomplete]

    def kept(gate: Gate) -> bool:
        highest = max(gate.probe.change, gate.probe.change_interval[1])
        return not (gate.probe.thin or gate.incomplete) and perplexity_change(highest) <= bound

    if falls or any(gate.forgot(tolerance) for gate in gates if gate.part or not gate.probe.thin):
        return "forgot", " ".join(sentences)
    sure = all(kept(gate) for gate in gates if gate.counts(tolerance))
    return "kept" if sure else "inconclusive", " ".join(sentences)


def _advice_on_forgetting(falls: Sequence[Regression], limit: float | None, training: Training | None) -> str:
    behavioural = any(fall.behavioural for fall in falls)
    if training is None:
        return "Fix it with `keeptune repair`, or tune it again with `keeptune tune`, which protects it."
    if not {"anchor", "durable"} & set(training.methods):
        protected = "how the model answers other prompts" if behavioural else "what the model knew"
        return f"Run again with --method anchor, the default, which protects {protected}."
    if behavioural:
        # A lower learning rate does not help here: it loses the task before it saves the behaviour.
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
