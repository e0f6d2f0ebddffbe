"""What the terminal says at the end of a run, laid out for 80 columns.

The layout is plain ASCII, so it survives a log file in any encoding.
"""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from keeptune.progress import literal
from keeptune.reporting import formats, tables
from keeptune.runs.records import Answer, Behaviour, ProbeResult, Result

_STYLES = {"good": "green", "bad": "red", "unsure": "yellow", "flat": ""}
_UNITS = "Loss is in nats per token, lower is better; PPL is perplexity."
_FLIPS = "Flips are answers that went right->wrong / wrong->right."
_THIN = "* Thin evidence: too few rows or tokens to trust the interval."


def summary(result: Result, *, answers: bool = False) -> RenderableType:
    """The verdict, any faults, the figures, and what to do next. `answers` adds the user's prompts."""
    verdict = result.verdict
    blocks: list[RenderableType] = [_headline(result)]
    if result.faults:
        blocks.append(labelled(_faults(result)))
    if probes := formats.ordered_probes(result):
        blocks.append(Group(_probe_table(probes), _notes([probe for _, probe in probes])))
    if result.line:
        blocks.append(_shared_table(tables.lessons(result.line)))
    if result.stress:
        blocks += map(_shared_table, tables.survival(result, result.stress))
    if result.lm_eval:
        notes = [safe_text(note, "dim") for note in tables.task_notes(result.lm_eval)]
        blocks.append(Group(_shared_table(tables.tasks(result.lm_eval, parts=False)), *notes))
    if answers:
        blocks += map(_answer, result.answers)

    lines = [(Text("Learned"), safe_text(verdict.learned)), (Text("Lost"), safe_text(verdict.lost))]
    if result.behaviour:
        lines.append((Text("Answers"), _behaviour(result.behaviour)))
    if result.repair:
        lines.append((Text("Repair"), safe_text(" ".join(tables.repair_notes(result, result.repair)))))
    if result.stress:
        lines.append((Text("Stress"), safe_text(" ".join(tables.stress_notes(result.stress)))))
    if budget := result.budget:
        style = _STYLES[formats.budget_tone(budget)]
        lines.append((Text("Budget"), safe_text(formats.budget_outcome(budget), style)))
        lines += [(Text(), safe_text(reason)) for reason in budget.reasons]
    if result.steering:
        lines.append((Text(), safe_text(tables.steering(result.steering))))
    lines.append((Text("Next"), safe_text(verdict.advice)))
    return spaced([*blocks, labelled(lines)])


def side_by_side(results: dict[str, Result]) -> RenderableType:
    """Several runs on the same probes, a column each."""
    lines = []
    for name, result in results.items():
        lines += [(safe_text(name), _headline(result)), *_faults(result)]
    blocks: list[RenderableType] = [labelled(lines)]

    aligned = formats.aligned_probes(list(results.values()))
    if not aligned:
        return spaced(blocks)
    table = bare_table()
    table.add_column("Change of loss", overflow="fold")
    for name in results:
        table.add_column(safe_text(name), justify="right", overflow="fold")
        table.add_column("PPL", justify="right", no_wrap=True)
    role = None
    for name, probes in aligned:
        present = [probe for probe in probes if probe]
        if present[0].role != role:
            role = present[0].role
            table.add_row(Text("To learn" if role == "learn" else "To keep", "bold"))
        cells = [Text("  ") + _name(name, any(probe.thin for probe in present))]
        for probe in probes:
            cells += [_margin(probe), _perplexity(probe)] if probe else [Text("-"), Text()]
        table.add_row(*cells)
    notes = [_UNITS, "Each change is given with the wider side of its 95% interval."]
    if any(probe and probe.thin for _, probes in aligned for probe in probes):
        notes.append(_THIN)
    return spaced([*blocks, Group(table, Text("\n".join(notes), "dim"))])


def _probe_table(probes: list[tuple[str, ProbeResult]]) -> Table:
    answered = any(probe.accuracy for _, probe in probes)
    table = bare_table()
    # Every column may fold: rich would squeeze the names out of a narrow terminal if only they could.
    table.add_column("Probe", overflow="fold", max_width=24)
    for heading in ["Loss", "Change [95% interval]", "PPL", *(["Flips"] if answered else [])]:
        table.add_column(heading, justify="right", overflow="fold")
    for name, probe in probes:
        change = Text(formats.signed(probe.change), _STYLES[formats.tone(probe)])
        cells = [
            _name(name, probe.thin),
            Text(f"{probe.loss_before:.3f} -> {probe.loss_after:.3f}"),
            Text.assemble(change, " ", (formats.interval(probe), "dim")),
            _perplexity(probe),
        ]
        if accuracy := probe.accuracy:
            cells.append(Text(f"{accuracy.flips.right_to_wrong}/{accuracy.flips.wrong_to_right}"))
        table.add_row(*cells, style="bold" if probe.role == "learn" else "")
    return table


def _shared_table(content: tables.Table) -> Table:
    table = bare_table()
    table.add_column(content.headings[0], overflow="fold", max_width=24)
    for heading in content.headings[1:]:
        table.add_column(heading, justify="right", overflow="fold")
    for line in content.lines:
        table.add_row(safe_text(line.name), *(safe_text(cell, _STYLES[line.tone]) for cell in line.cells))
    return table


def _behaviour(behaviour: Behaviour) -> Text:
    shares = [
        safe_text(f"{name} {share.before:.0%}->{share.after:.0%}", _STYLES[formats.share_tone(share)])
        for name, share in behaviour.passed.items()
    ]
    passing = [Text.assemble("Passing: ", Text(", ").join(shares), ".")] if shares else []
    return Text(" ").join([*passing, *map(safe_text, tables.behaviour_notes(behaviour))])


def _answer(answer: Answer) -> Group:
    table = Table(box=None, pad_edge=False, header_style="dim", expand=True)
    for heading, stopped in ("Before", answer.stopped_before), ("After", answer.stopped_after):
        table.add_column(heading if stopped else f"{heading} (cut off)", overflow="fold", ratio=1)
    table.add_row(safe_text(answer.before.strip()), safe_text(answer.after.strip()))
    return Group(safe_text(answer.prompt, "bold"), table)


def _notes(probes: list[ProbeResult]) -> Text:
    notes = [_UNITS]
    if any(probe.accuracy for probe in probes):
        notes.append(_FLIPS)
    if any(probe.thin for probe in probes):
        notes.append(_THIN)
    return Text("\n".join(notes), "dim")


def _margin(probe: ProbeResult) -> Text:
    """Two whole intervals do not fit beside each other in 80 columns."""
    low, high = probe.change_interval
    margin = f"+/-{max(high - probe.change, probe.change - low):.3f}" if probe.items > 1 else "(one row)"
    return Text.assemble((formats.signed(probe.change), _STYLES[formats.tone(probe)]), " ", (margin, "dim"))


def _perplexity(probe: ProbeResult) -> Text:
    return Text(formats.percent(probe.perplexity_change), _STYLES[formats.tone(probe)])


def _name(name: str, thin: bool) -> Text:
    return safe_text(name + ("*" if thin else ""))


def _headline(result: Result) -> Text:
    return safe_text(result.verdict.headline, f"bold {_STYLES[formats.verdict_tone(result)]}".strip())


def _faults(result: Result) -> list[tuple[Text, Text]]:
    return [(Text("FAULT", "red"), safe_text(fault.message, "red")) for fault in result.faults]


def safe_text(text: str, style: str = "") -> Text:
    return literal(formats.printable(text), style)


def bare_table() -> Table:
    return Table(box=None, pad_edge=False, header_style="dim")


def figure_table(first: str, headings: list[str]) -> Table:
    table = bare_table()
    table.add_column(first, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def labelled(lines: list[tuple[Text, Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", overflow="fold")
    grid.add_column(overflow="fold")
    for label, sentence in lines:
        if sentence:
            grid.add_row(label, sentence)
    return grid


def spaced(blocks: list[RenderableType]) -> Group:
    return Group(*[part for block in blocks for part in (Text(), block)][1:])
