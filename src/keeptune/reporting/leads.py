"""The figures that a summary, a page and a model card begin with. All are ASCII."""

import math
from dataclasses import dataclass, replace

from keeptune.measure.significance import SPILLOVER_LABEL, AnswerMetrics, gates_of
from keeptune.reporting import formats
from keeptune.reporting.formats import Tone
from keeptune.runs.records import BEHAVIOURS, ProbeResult, Result


@dataclass(frozen=True)
class Lead:
    figure: str
    label: str
    tone: Tone = "flat"

    def __str__(self) -> str:
        return f"{self.figure} {self.label}"


def learning(result: Result) -> Lead | None:
    """The task score, or perplexity if there are no answers to score."""
    if task := result.task:
        label = f"{formats.METRICS[task.metric]} on {task.probe}{_thin(task.thin)}"
        return Lead(formats.share_change(task), label, formats.task_tone(task))
    if result.knowledge and (found := result.knowledge.leading):
        right = found[1].right
        return Lead(formats.share_change(right), f"of questions on {found[0]}", formats.share_tone(right))
    leading = formats.leading_probe(result, "learn")
    return _perplexity(*leading) if leading else None


def forgetting(result: Result) -> Lead | None:
    """The worst loss, if the model forgot.

    A rise of perplexity is weighed as the share of their probability that the true tokens lost.
    """
    gates, falls = (
        gates_of(result.probes, result.builtin),
        AnswerMetrics.of(result).regressions(result.probes),
    )
    clear = max((gate.probe.change for gate in gates if gate.clearly_above(0)), default=0)
    if falls and falls[0].size >= -math.expm1(-clear):
        return Lead(formats.share_change(falls[0].share), falls[0].label, "bad")
    if result.verdict.retention == "forgot" and clear:
        worst = max(gates, key=lambda gate: gate.probe.change)
        lead = _perplexity(formats.POOLED if worst.probe is result.builtin else worst.name, worst.probe)
        if worst.clearly_above(0):
            return replace(lead, tone="bad")
        sure = next(gate for gate in gates if gate.probe.change == clear)
        rise = formats.percent(sure.probe.perplexity_change)
        return Lead(lead.figure, f"{lead.label}, which may be chance; {rise} on {sure.name} is not", "bad")
    if result.verdict.retention == "kept" and result.behaviour and result.behaviour.passed:
        return Lead(f"0 of {len(result.behaviour.passed)}", "behaviours fell significantly", "good")
    leading = formats.leading_probe(result, "keep")
    return _perplexity(*leading) if leading else None


def spillover(result: Result) -> Lead | None:
    spill = result.spillover
    return (
        Lead(formats.share_change(spill), SPILLOVER_LABEL, "bad" if spill.rose else "flat") if spill else None
    )


def refusals(result: Result) -> Lead | None:
    share = result.behaviour.passed.get("declining") if result.behaviour else None
    if share is None:
        return None
    return Lead(
        formats.share_change(share), f"of answers {BEHAVIOURS['declining']}", formats.share_tone(share)
    )


def chosen_answers(result: Result) -> Lead | None:
    """Only if they lost probability. DPO is content as long as the rejected ones lose more."""
    task = result.task
    probe = result.probes[task.probe] if task and task.margins else None
    if not (probe and probe.worsened):
        return None
    return Lead(formats.percent(probe.perplexity_change), "perplexity: they lost probability", "unsure")


def opening(result: Result) -> dict[str, Lead]:
    """By name: the task score, what a pair's chosen answers lost, spill-over, and any loss that is worse."""
    leads = {
        "Task": learning(result) if result.task or result.knowledge else None,
        "Chosen answers": chosen_answers(result),
        "Spill-over": spillover(result),
    }
    if worst := forgetting(result):
        shown = worst in leads.values() or result.verdict.retention != "forgot" or worst.tone != "bad"
        leads["Worst loss"] = None if shown else worst
    return {name: lead for name, lead in leads.items() if lead}


def compared(results: dict[str, Result]) -> list[tuple[str, str, list[Lead | None]]]:
    """Each figure that any of the runs has: its name, its label, and every run's."""
    readers = {
        "Task": lambda result: learning(result) if result.task else None,
        "Spill-over": spillover,
        "Refusals": refusals,
    }
    rows = []
    for name, read in readers.items():
        leads = [read(result) for result in results.values()]
        if known := next(filter(None, leads), None):
            rows.append((name, known.label, leads))
    return rows


def _perplexity(name: str, probe: ProbeResult) -> Lead:
    label = f"perplexity on {name}{_thin(probe.thin)}"
    return Lead(formats.percent(probe.perplexity_change), label, formats.tone(probe))


def _thin(thin: bool) -> str:
    return " (thin evidence)" if thin else ""
