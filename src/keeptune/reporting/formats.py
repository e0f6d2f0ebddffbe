"""Figures and orderings that the terminal, the pages and the model card must agree on."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from keeptune.progress import duration
from keeptune.runs.records import (
    Accuracy,
    Budget,
    Drift,
    Fault,
    ProbeResult,
    Result,
    Role,
    Share,
    Spillover,
    TaskScore,
    Training,
)

ROLES: tuple[Role, ...] = ("learn", "keep")
POOLED = "all built-in"
METRICS = {"exact": "exactly right", "f1": "token F1", "preference": "of pairs ranked as chosen"}
ROUNDING = 1e-9  # means of equal scores can differ by this much

Tone = Literal["good", "bad", "unsure", "flat"]

# Control codes, the marks that reverse reading order, and halves of surrogate pairs, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def typeset(text: str) -> str:
    """For the page: arrows, minus signs, and the sign that ends a factor."""
    text = re.sub(r"(?<![^\s\[])-(?=\d)", "−", text.replace(" -> ", " → "))
    return re.sub(r"^(>?\d+)x$", r"\1×", text)


def signed(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "n/a"
    return f"{value:+.{digits}f}" if round(value, digits) else f"{0:.{digits}f}"


def percent(change: float) -> str:
    """A relative change. A broken model's perplexity is shown as a factor, to keep the column narrow."""
    if not math.isfinite(change):
        return "n/a"
    if change >= 9999:
        return ">9999x"
    if change >= 9:
        return f"{1 + change:.0f}x"
    return f"{signed(100 * change, 1)}%"


def points(share: float) -> str:
    """A score out of 100."""
    return signed(100 * share, 1).removeprefix("+")


def bracketed(ends: Iterable[float] | None, write: Callable[[float], str] = signed) -> str:
    return "[{}, {}]".format(*map(write, ends)) if ends else ""


def wider_side(value: float, ends: Iterable[float]) -> float:
    """Of an interval, for where both its ends do not fit."""
    return max(abs(end - value) for end in ends)


def interval(probe: ProbeResult) -> str:
    if probe.items < 2:
        return "[one row]"  # resampling one row gives a point, which would read as certainty
    return bracketed(probe.change_interval)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def those_that_apply(sentences: Mapping[str, object]) -> list[str]:
    return [sentence for sentence, applies in sentences.items() if applies]


def undominated(pairs: Sequence[tuple[float, float]]) -> list[bool]:
    """For each (learning, forgetting): is no other pair as good on both, and better on one?"""
    return [
        not any(other != pair and other[0] >= pair[0] and other[1] <= pair[1] for other in pairs)
        for pair in pairs
    ]


def interval_tone(ends: Sequence[float] | None) -> Tone:
    """Of a figure where higher is better: a colour only if its interval excludes zero."""
    return "flat" if not ends else "good" if ends[0] > 0 else "bad" if ends[1] < 0 else "flat"


def tone(probe: ProbeResult) -> Tone:
    """Only a change that the evidence supports earns a colour."""
    low, high = probe.change_interval
    return "flat" if probe.thin else interval_tone((-high, -low))


def share_change(share: Accuracy | Share | Spillover | TaskScore) -> str:
    """With a decimal where whole numbers would hide a change."""
    digits = 1 if 0 < abs(share.after - share.before) < 0.03 else 0
    return f"{share.before:.{digits}%} -> {share.after:.{digits}%}"


def share_tone(share: Accuracy) -> Tone:
    return "bad" if share.fell else "good" if share.significant else "flat"


def task_tone(task: TaskScore) -> Tone:
    return "flat" if not task.significant else "good" if task.after > task.before else "bad"


def clipped(text: str, most: int, *, keep_end: bool = False) -> str:
    text = text.strip()
    if len(text) <= most:
        return text
    return f"...{text[-most:]}" if keep_end else f"{text[:most]}..."


def grave(faults: Iterable[Fault]) -> list[Fault]:
    """Another tokenizer or template is no fault in itself: the figures show whether it does harm."""
    return [fault for fault in faults if fault.harmful or fault.kind not in ("tokenizer", "template")]


def has_drifted(result: Result) -> bool:
    return bool(result.drift and result.drift.retention == "forgot")


def since(drift: Drift) -> str:
    return "the original model" if drift.since == 1 else f"the model before stage {drift.since}"


def verdict_tone(result: Result) -> Tone:
    verdict, budget = result.verdict, result.budget
    if verdict.retention == "forgot" or any(gate and not gate.passed for gate in (budget, result.served)):
        return "bad"
    if grave(result.faults) or verdict.retention == "inconclusive" or has_drifted(result):
        return "unsure"
    if verdict.learning in ("not learned", "inconclusive"):
        return "unsure"
    return "good" if verdict.retention == "kept" else "flat"


def budget_outcome(budget: Budget) -> str:
    limit = f"the limit of {100 * budget.limit:g}%"
    finding = f"inconclusive at {limit}" if budget.outcome == "inconclusive" else f"{budget.outcome} {limit}"
    return f"{'Passed' if budget.passed else 'Failed'}, {finding}."


def budget_tone(budget: Budget) -> Tone:
    return "bad" if not budget.passed else "good" if budget.outcome == "within" else "unsure"


def ordered_probes(result: Result) -> list[tuple[str, ProbeResult]]:
    """What was to be learned, the user's keep files, the built-in probes, and those pooled."""
    probes = sorted(result.probes.items(), key=lambda pair: (pair[1].role != "learn", pair[1].builtin))
    return [*probes, (POOLED, result.builtin)] if result.builtin else probes


def leading_probe(result: Result, role: Role) -> tuple[str, ProbeResult] | None:
    """The one figure to set large: the worst of those that a verdict on this role rests on."""
    probes = [
        (name, probe)
        for name, probe in ordered_probes(result)
        if probe.role == role and (not probe.builtin or result.builtin in (None, probe))
    ]
    return max(probes, key=lambda pair: (not pair[1].thin, pair[1].change), default=None)


def aligned_probes(results: list[Result]) -> list[tuple[str, list[ProbeResult | None]]]:
    """Each probe with its figures in every run, or None where a run lacks it."""
    runs = [dict(ordered_probes(result)) for result in results]
    known = {name: probe for run in runs for name, probe in run.items()}
    names = sorted(known, key=lambda name: (known[name].role != "learn", known[name].builtin, name == POOLED))
    return [(name, [run.get(name) for run in runs]) for name in names]


def _rows_read(training: Training) -> str:
    """If the run did not count them, they are estimated from its steps."""
    drawn = training.steps * training.batch_size
    epochs = drawn / max(1, training.rows) if training.epochs is None else training.epochs
    if epochs >= 1:
        return count(training.rows, "row")
    read = drawn if training.rows_read is None else training.rows_read
    return f"{read:,} of {count(training.rows, 'row')} read, in {epochs:.2g} epochs"


def dpo(beta: float, sft_weight: float) -> str:
    supervised = f", and the chosen answers' own loss at weight {sft_weight:g}" if sft_weight else ""
    return f"DPO with beta {beta:g}{supervised}"


def settings(result: Result) -> list[tuple[str, str]]:
    """How the model was trained and saved, as labels and values."""
    rows = [("Base model", result.base)]
    if result.repair:
        rows.append(("Repaired from", result.repair.source))
    if training := result.training:
        unit = "pair" if training.beta else "row"
        rows += [
            ("Data", f"{training.data} ({_rows_read(training)})"),
            *([("Objective", dpo(training.beta, training.sft_weight))] if training.beta else []),
            ("Method", " + ".join(training.methods) or "plain"),
            ("Weights trained", f"LoRA, rank {training.lora}" if training.lora else "all"),
            (
                "Steps",
                f"{training.steps:,}, of {count(training.batch_size, unit)} each",
            ),
            ("Length limit", count(training.max_length, "token")),
            ("Learning rate", f"{training.lr:g}"),
            ("Tokens trained on", f"{training.tokens:,}"),
            ("Seed", str(training.seed)),
            ("Training time", f"{duration(training.seconds)} on {training.device}, {training.precision}"),
        ]
    if export := result.export:
        rows += [
            ("Saved as", f"{'an adapter' if export.form == 'adapter' else 'a full model'}, {export.dtype}"),
            ("Reload check", f"log-probabilities differ by at most {export.reload_difference:.2g}"),
            *[("System prompt", "ships with the model")] * export.has_system,
        ]
    return rows
