"""The tables and sentences of a run, which its report and its model card share. All are ASCII."""

from keeptune.reporting import formats
from keeptune.reporting.blocks import (
    Cell,
    Column,
    Content,
    Notice,
    Paragraph,
    Row,
    Table,
    in_terminal,
    marked,
    on_page,
)
from keeptune.reporting.privacy import base_name
from keeptune.runs.records import (
    BEHAVIOURS,
    Accuracy,
    Behaviour,
    Drift,
    Fault,
    Margins,
    ProbeResult,
    Repair,
    Result,
    StageSummary,
    Steering,
    Stress,
    Survival,
    TaskResult,
    TaskScore,
)

_NO_METRIC = "no right/wrong metric"
_MOST_FIELDS = 12


def faults(found: list[Fault]) -> Content:
    grave = formats.grave(found)
    title = (
        "Check the pipeline before trusting these figures"
        if grave
        else "The two differ in more than their weights"
    )
    items = [marked("<b>{}.</b> {}", fault.kind.capitalize(), fault.message) for fault in found]
    lines = [
        Paragraph(fault.message, "FAULT", tone="bad")
        if fault in grave
        else Paragraph(fault.message, "Differs")
        for fault in found
    ]
    return [on_page(Notice(title, "", items, "bad" if grave else "unsure", css="faults")), in_terminal(lines)]


def probes(named: list[tuple[str, ProbeResult]]) -> Table:
    rows = []
    for name, probe in named:
        flips = probe.accuracy.flips if probe.accuracy else None
        interval = formats.interval(probe)
        cells: list[str | Cell] = [
            name + "*" * probe.thin,
            f"{probe.loss_before:.3f} -> {probe.loss_after:.3f}",
            Cell(formats.signed(probe.change), formats.tone(probe), note=interval, dim=f" {interval}"),
            Cell(formats.percent(probe.perplexity_change), formats.tone(probe)),
            f"{flips.right_to_wrong}/{flips.wrong_to_right}" if flips else "",
        ]
        rows.append(Row(cells, style="chosen" if probe.role == "learn" else ""))
    answered = any(probe.accuracy for _, probe in named)
    return Table(["Probe", "Loss", "Change [95% interval]", "PPL", Column("Flips", when=answered)], rows)


def compared_probes(results: dict[str, Result]) -> Table:
    """Two whole intervals do not fit beside each other in 80 columns, so each is given as a margin."""

    def figures(probe: ProbeResult | None) -> list[str | Cell]:
        if probe is None:
            return ["-", ""]
        margin = formats.wider_side(probe.change, probe.change_interval)
        spread = f" +/-{margin:.3f}" if probe.items > 1 else " (one row)"
        return [
            Cell(formats.signed(probe.change), formats.tone(probe), dim=spread),
            Cell(formats.percent(probe.perplexity_change), formats.tone(probe)),
        ]

    rows, role = [], None
    for name, each in formats.aligned_probes(list(results.values())):
        present = [probe for probe in each if probe]
        if present[0].role != role:
            role = present[0].role
            rows.append(Row([f"To {role}"], style="group"))
        thin = any(probe.thin for probe in present)
        rows.append(Row([f"  {name}{'*' * thin}", *(cell for probe in each for cell in figures(probe))]))
    return Table(["Change of loss", *(heading for name in results for heading in (name, "PPL"))], rows)


def fields(task: TaskScore) -> Table:
    """Those most often wrong come first."""
    named = sorted(task.fields.items(), key=lambda entry: (entry[1].after - 1) * entry[1].items)
    shares = [*named[:_MOST_FIELDS], *([("all fields", task.all_fields)] if task.all_fields else [])]
    lines = [[name, f"{share.items:,}", formats.share_change(share)] for name, share in shares]
    return Table(["JSON field", "Values", "Right"], lines)


def margins(found: Margins) -> Table:
    sides = {"Chosen answer": found.chosen, "Rejected answer": found.rejected}
    sides["Margin"] = found.chosen[0] - found.rejected[0], found.chosen[1] - found.rejected[1]
    lines = [
        [name, f"{before:.2f} -> {after:.2f}", formats.signed(after - before, 2)]
        for name, (before, after) in sides.items()
    ]
    return Table(["Mean of a pair", "Log-probability", "Change"], lines)


def score_notes(task: TaskScore) -> list[str]:
    low, high = (formats.signed(100 * edge, 0) for edge in task.change_interval)
    notes = [
        f"On {formats.count(task.items, 'row')}; the 95% interval of the change is {low} to {high} points."
    ]
    if task.cut:
        notes.append(f"Not scored: {formats.count(task.cut, 'row')} whose answer --max-length cut short.")
    return notes


def behaviour(measured: Behaviour) -> Table:
    lines = [
        Row(
            [
                Cell(name, note=f"Answers that {BEHAVIOURS.get(name, 'pass')}"),
                f"{measured.prompts[name]:,}",
                *_share(share),
            ],
            formats.share_tone(share),
        )
        for name, share in measured.passed.items()
    ]
    return Table(["Behaviour", "Prompts", "Passed", "Lost", "Gained", "p"], lines)


def behaviour_notes(measured: Behaviour) -> list[str]:
    notes = []
    if length := measured.length:
        low, high = (formats.signed(edge, 1) for edge in length.change_interval)
        notes.append(
            f"Mean length {length.before:.1f} -> {length.after:.1f} tokens, "
            f"a change of {formats.signed(length.after - length.before, 1)} [{low}, {high}]."
        )
    for reason in dict.fromkeys(measured.unmeasured.values()):
        names = ", ".join(name for name, why in measured.unmeasured.items() if why == reason)
        notes.append(f"Not measured: {names}, since {reason}.")
    return notes


def tasks(results: dict[str, TaskResult], *, parts: bool) -> Table:
    """With `parts`, the tasks of a group follow it."""
    lines = [
        Row(
            [
                Cell(name, note=f"Part of {task.group}" if task.group else ""),
                f"{task.documents:,}",
                task.metric or _NO_METRIC,
                *_share(task.accuracy),
            ],
            formats.share_tone(task.accuracy) if task.accuracy and not task.group else "flat",
        )
        for name, task in results.items()
        if parts or not task.group
    ]
    return Table(["lm-eval task", "Docs", "Metric", "Accuracy", "Lost", "Gained", "p"], lines)


def task_notes(results: dict[str, TaskResult]) -> list[str]:
    """What lm-eval gave for each task that cannot be judged."""
    notes = []
    for name, task in results.items():
        if task.accuracy is None:
            figures = ", ".join(f"{key} {old:.4g} -> {new:.4g}" for key, (old, new) in task.metrics.items())
            notes.append(f"{name} has {_NO_METRIC} and is not judged{': ' if figures else ''}{figures}.")
    return notes


def _share(share: Accuracy | None) -> list[str]:
    if share is None:
        return [""] * 4
    return [
        formats.share_change(share),
        f"{share.flips.right_to_wrong:,}",
        f"{share.flips.wrong_to_right:,}",
        "<0.001" if share.p < 0.001 else f"{share.p:.2g}",
    ]


def steering(steered: Steering) -> str:
    parts = []
    if steered.drift:
        name, rise = max(steered.drift.items(), key=lambda entry: entry[1])
        worst = "at most " if len(steered.drift) > 1 else ""
        parts.append(f"perplexity on the steering rows ended {worst}{formats.percent(rise)} ({name})")
    if wrong := [f"{name} {share:.0%}" for name, share in steered.answers.items() if share > 0]:
        parts.append(f"steering prompts that went wrong: {', '.join(wrong)}")
    if steered.pressure:
        parts.append(f"the protection ended at {steered.pressure[-1][1]:.3g} times its strength")
    if steered.rate and steered.rate[-1][1] < 1:
        parts.append(f"the learning rate ended at {steered.rate[-1][1]:.0%} of its schedule")
    parts.append(
        "the whole update was kept" if steered.share == 1 else f"{steered.share:.0%} of the update was kept"
    )
    return f"Steered: {'; '.join(parts)}."


def repair_notes(result: Result, repair: Repair) -> list[str]:
    kept = (
        "No learning was measured in it, so there is no share of that to give."
        if repair.learning_kept is None
        else f"{repair.learning_kept:.0%} of its learning is kept."
    )
    chosen = next((f", by {edit.name}" for edit in repair.edits if edit.chosen), "")
    notes = [f"Repaired {repair.source}{chosen}. {kept}"]
    if repair.task and (task := result.task):
        was = f"{repair.task.after:.0%} {formats.METRICS[task.metric]}"
        notes.append(f"Its task score was {was}, and is now {task.after:.0%}.")
    repaired = dict(formats.ordered_probes(result))
    broken = _broken(result, repair)
    if (worst := formats.leading_probe(broken, "keep")) and worst[0] in repaired:
        name, probe = worst
        notes.append(
            f"Against the base, perplexity on {name} was {formats.percent(probe.perplexity_change)} "
            f"and is now {formats.percent(repaired[name].perplexity_change)}."
        )
    return notes


def repair_probes(result: Result, repair: Repair) -> Table:
    def cells(probe: ProbeResult | None) -> list[str]:
        if probe is None:
            return ["", ""]
        return [
            f"{formats.signed(probe.change)} {formats.interval(probe)}",
            formats.percent(probe.perplexity_change),
        ]

    lines: list[list[str | Cell]] = [
        [Cell(name, note=f"To {known.role}"), *cells(broken), *cells(repaired)]
        for name, (broken, repaired) in formats.aligned_probes([_broken(result, repair), result])
        if (known := broken or repaired)
    ]
    return Table(
        ["Probe", "Loss change, unrepaired", "Perplexity", "Loss change, repaired", "Perplexity"], lines
    )


def _broken(result: Result, repair: Repair) -> Result:
    return result.model_copy(update={"probes": repair.probes, "builtin": repair.builtin})


def edits(repair: Repair) -> Table:
    lines = [
        Row(
            [edit.name, f"{edit.learning:.0%}", formats.percent(edit.drift), "chosen" if edit.chosen else ""],
            "good" if edit.chosen else "flat",
        )
        for edit in repair.edits
    ]
    return Table(["Edit", "Learning kept", "Largest rise of perplexity", ""], lines)


def survival(result: Result, stress: Stress) -> tuple[Table, Table]:
    """The losses, and the accuracies of any probes that have answers."""
    losses, accuracies = [], []
    for name, probe in stress.probes.items():
        figures = [f"{loss:.3f}" for loss in (probe.loss_base, probe.loss_tuned, probe.loss_stressed)]
        losses.append([name, *figures, _surviving(probe, result.probes[name].thin)])
        if answers := probe.accuracy:
            figures = [f"{share:.1%}" for share in (probe.accuracy_base, answers.before, answers.after)]
            accuracies.append([name, *figures, *_share(answers)[1:]])
    models = ["Base", "Tuned", "Stressed"]
    return (
        Table(["Loss under stress", *models, "Gain left [95% interval]"], losses),
        Table(["Accuracy under stress", *models, "Lost", "Gained", "p"], accuracies),
    )


def _surviving(probe: Survival, thin: bool) -> str:
    if probe.share is None:
        return "undefined: no clear gain"
    share, *edges = (f"{value:z,.1%}" for value in (probe.share, *(probe.share_interval or ())))
    return f"{share} [{', '.join(edges) or 'one row'}]{' (thin)' if thin else ''}"


def stress_notes(stress: Stress) -> list[str]:
    """The file goes by its base name, since a page may be shared."""
    run, held = stress.training, stress.held_out
    notes = [
        f"A copy of the tuned model was trained plainly on {base_name(run.data)}: "
        f"{formats.count(run.steps, 'step')} of {formats.count(run.batch_size, 'row')} "
        f"at learning rate {run.lr:g}, {f'LoRA of rank {run.lora}' if run.lora else 'all weights'}."
    ]
    if held is None:
        return [*notes, "What it learned there was not measured: no rows could be held out."]
    notes.append(
        f"Its loss on {formats.count(held.items, 'held-out row')} of that file went "
        f"{held.loss_before:.3f} -> {held.loss_after:.3f}, a change of {formats.signed(held.change)} "
        f"{formats.interval(held)}{', on thin evidence' if held.thin else ''}."
    )
    if not held.improved:
        notes.append("It did not measurably learn that file, so what survives says little.")
    return notes


def _share_kept(stage: StageSummary) -> str:
    if stage.losses[-1] is None:
        return "not measured"
    return "no gain" if stage.kept is None else f"{stage.kept:.0%}"


def stage_losses(line: list[StageSummary]) -> Table:
    rows = [
        (stage, [*map(_figure, [stage.loss_before, *stage.losses]), _share_kept(stage)]) for stage in line
    ]
    return _by_stage("Loss", "Gain kept", rows)


def stage_scores(line: list[StageSummary]) -> Table:
    """Of the stages that taught answers. Points are those gained or lost since its own stage."""
    rows = []
    for stage in (stage for stage in line if stage.metric):
        first, last = stage.scores[0], stage.scores[-1]
        change = "-" if first is None or last is None else formats.signed(100 * (last - first), 1)
        scores = [_figure(score, ".1%") for score in (stage.score_before, *stage.scores)]
        rows.append((stage, [*scores, change if stage.scores[1:] else ""]))
    return _by_stage("Score", "Points", rows, scored=True)


def _figure(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def _by_stage(
    what: str, outcome: str, rows: list[tuple[StageSummary, list[str]]], scored: bool = False
) -> Table:
    """A row's figures begin with that from before its stage. The later stages' start further right."""
    if not rows:
        return Table([], [])
    first, lines = rows[0][0], []
    for stage, (before, *after) in rows:
        name = Cell(
            stage.probe + " (F1)" * (scored and stage.metric == "f1"),
            note=f"{stage.data}, with {' + '.join(stage.methods) or 'plain'}",
        )
        lines.append(Row([name, before, *[""] * (len(first.losses) - len(stage.losses)), *after]))
    stages = [f"Stage {first.stage + later}" for later in range(len(first.losses))]
    return Table([what, "Before", *stages, outcome], lines)


def drift_notes(drift: Drift) -> str:
    system = " The system prompt has changed since, and may explain a change of behaviour."
    return drift.lost + system * bool(drift.other_system and drift.behaviour)


def drift_probes(drift: Drift) -> Table:
    named = sorted(drift.probes.items(), key=lambda pair: pair[1].builtin)
    return probes([*named, (formats.POOLED, drift.builtin)] if drift.builtin else named)
