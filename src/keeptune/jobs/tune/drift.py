"""A model against the one that its first stage started from. Small losses in each stage add up.

That model's scores travel with the history, so it is not run again, and need not exist any more.
"""

from collections.abc import Collection, Sequence

from keeptune.measure.behaviour import BehaviourEval
from keeptune.measure.probes import Probe
from keeptune.measure.significance import AnswerMetrics
from keeptune.measure.statistics import summarise_probes
from keeptune.measure.verdict import judge
from keeptune.runs.folder import RunFolder, hashed
from keeptune.runs.history import Baseline, BaselineItem
from keeptune.runs.records import INSTRUCTIONS, Drift, ItemScore, Manifest, Reply, RunData


def baseline_of(run: RunFolder, stage: int, taught: Collection[str]) -> Baseline | None:
    """The scores of the model that `run` started from, but for the probes of what earlier stages `taught`."""
    data, manifest = run.run_data(), run.manifest()
    kept = {name for name, probe in data.result.probes.items() if probe.role == "keep"}.difference(taught)
    items = [
        BaselineItem(
            probe=item.probe,
            line=item.line,
            losses=item.loss_before,
            top=item.top_before,
            right=item.right_before,
            checksum=item.checksum,
        )
        for item in data.items
        if item.probe in kept
    ]
    if not items:
        return None
    return Baseline(
        stage=stage,
        system=_system(manifest),
        files={name: digest for name in sorted(kept) if (digest := _file(manifest, name))},
        items=items,
        passed={reply.prompt: reply.passed_before for reply in data.replies},
    )


def drift_from(
    baseline: Baseline, manifest: Manifest, data: RunData, probes: Sequence[Probe]
) -> Drift | None:
    """On the rows and prompts that both runs were measured on."""
    other_system = baseline.system != _system(manifest)
    same = {probe.name for probe in probes if baseline.files.get(probe.name) == _file(manifest, probe.name)}
    items = _paired_items(baseline, data.items, same - {INSTRUCTIONS} if other_system else same)
    if not items:
        return None
    found = {item.probe for item in items}
    results, builtin = summarise_probes([probe for probe in probes if probe.name in found], items)
    behaviour = BehaviourEval().summarise(_paired_replies(baseline, data.replies))
    # The lengths of the first model's answers are not stored.
    behaviour = behaviour and behaviour.model_copy(update={"length": None})
    shares, results = AnswerMetrics(behaviour=behaviour).corrected(results)
    verdict = judge(results, builtin, [], None, None, shares)
    return Drift(
        since=baseline.stage,
        retention=verdict.retention,
        lost=verdict.lost,
        probes=results,
        builtin=builtin,
        behaviour=shares.behaviour,
        other_system=other_system,
    )


def _system(manifest: Manifest) -> str | None:
    return hashed(manifest.settings.get("system"))


def _file(manifest: Manifest, probe: str) -> str | None:
    return manifest.inputs.get(f"keep probe {probe}")


def _paired_items(baseline: Baseline, items: Sequence[ItemScore], probes: Collection[str]) -> list[ItemScore]:
    """Another --max-length or --probe-tokens reads more or less of a row, which then has no partner."""
    first = {(one.probe, one.line, len(one.losses), one.checksum): one for one in baseline.items}
    return [
        new.model_copy(update={"loss_before": old.losses, "top_before": old.top, "right_before": old.right})
        for new in items
        if new.probe in probes
        and (old := first.get((new.probe, new.line, len(new.loss_after), new.checksum)))
    ]


def _paired_replies(baseline: Baseline, replies: Sequence[Reply]) -> list[Reply]:
    return [
        reply.model_copy(update={"passed_before": passed})
        for reply in replies
        if (passed := baseline.passed.get(reply.prompt)) and passed.keys() == reply.passed_after.keys()
    ]
