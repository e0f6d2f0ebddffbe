"""What the terminal says at the end of a run, laid out for 80 columns.

The layout is plain ASCII, so it survives a log file in any encoding.
"""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from keeptune.progress import literal
from keeptune.reporting import excerpts, formats, leads, tables
from keeptune.runs.records import Answer, Behaviour, ProbeResult, Result, TaskScore

_STYLES = {"good": "green", "bad": "red", "unsure": "yellow", "flat": ""}
_UNITS = "Loss is in nats per token, lower is better; PPL is perplexity."
_FLIPS = "Flips are answers that went right->wrong / wrong->right."
_THIN = "* Thin evidence: too few rows or tokens to trust the interval."
_EXAMPLES, _LINES_LISTED, _QUOTED_CHARACTERS = 3, 20, 130


def summary(result: Result, *, answers: bool = False) -> RenderableType:
    """The verdict, any faults, the figures, and what to do next. `answers` adds the user's prompts."""
    verdict = result.verdict
    blocks: list[RenderableType] = [_headline(result)]
    if result.faults:
        blocks.append(labelled(_faults(result)))
    if opening := leads.opening(result):
        blocks.append(labelled([(Text(name), _lead(lead)) for name, lead in opening.items()]))
    if result.task:
        blocks += _task(result.task)
    if result.spillover and result.spillover.examples:
        examples = [
            [("Asked", one.prompt), ("Got", _said(one.after, one.stopped_after))]
            for one in result.spillover.examples[:_EXAMPLES]
        ]
        blocks.append(_quoted(f"Spill-over: {formats.count(result.spillover.began, 'prompt')}", examples))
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
    if rows := leads.compared(results):
        blocks.append(_compared(list(results), rows))
    for prompt, answers in excerpts.shared_answers(results):
        said = [(safe_text(name), _quote(_said(text, stopped))) for name, text, stopped in answers]
        blocks.append(Group(safe_text(prompt, "bold"), labelled(said, "dim")))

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


def _lead(lead: leads.Lead) -> Text:
    return Text.assemble((lead.figure, f"bold {_STYLES[lead.tone]}".strip()), " ", safe_text(lead.label))


def _compared(names: list[str], rows: list[tuple[str, str, list[leads.Lead | None]]]) -> Group:
    table = bare_table()
    table.add_column("Before -> after", style="bold")
    for name in names:
        table.add_column(safe_text(name), justify="right", overflow="fold")
    for name, _, figures in rows:
        table.add_row(name, *(Text(one.figure, _STYLES[one.tone]) if one else "-" for one in figures))
    return Group(table, *(safe_text(f"{name}: % {label}.", "dim") for name, label, _ in rows))


def _task(task: TaskScore) -> list[RenderableType]:
    blocks: list[RenderableType] = [_shared_table(tables.fields(task))] if task.all_fields else []
    if task.cut:
        blocks.append(safe_text(" ".join(tables.score_notes(task)), "dim"))
    # Free text always differs from its reference, so its lowest scores are left to the page.
    if task.metric == "exact" and task.wrong:
        lines = ", ".join(str(miss.line) for miss in task.wrong[:_LINES_LISTED])
        more = f" and {len(task.wrong) - _LINES_LISTED:,} more" if task.wrong[_LINES_LISTED:] else ""
        examples = [
            [
                (f"Line {miss.line}", formats.clipped(miss.prompt, _QUOTED_CHARACTERS - 3, keep_end=True)),
                ("Expected", miss.expected or ""),
                ("Got", _said(miss.got or "", miss.stopped)),
            ]
            for miss in task.wrong[:_EXAMPLES]
            if miss.prompt is not None
        ]
        blocks.append(_quoted(f"Still wrong: line{'s' * (len(task.wrong) > 1)} {lines}{more}", examples))
    return blocks


def _quoted(title: str, examples: list[list[tuple[str, str]]]) -> Group:
    lines = [(Text(f"  {label}"), _quote(text)) for example in examples for label, text in example]
    return Group(Text(title, "bold"), *([labelled(lines, "dim")] if lines else []))


def _quote(text: str) -> Text:
    return safe_text(formats.clipped(" ".join(text.split()), _QUOTED_CHARACTERS) or "(nothing)")


def _said(text: str, stopped: bool) -> str:
    return text if stopped else f"{text.rstrip()}..."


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
    return [
        (Text("FAULT", "red"), safe_text(fault.message, "red"))
        if formats.grave([fault])
        else (Text("Differs"), safe_text(fault.message))
        for fault in result.faults
    ]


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


def labelled(lines: list[tuple[Text, Text]], style: str = "bold") -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=style, overflow="fold")
    grid.add_column(overflow="fold")
    for label, sentence in lines:
        if sentence:
            grid.add_row(label, sentence)
    return grid


def spaced(blocks: list[RenderableType]) -> Group:
    return Group(*[part for block in blocks for part in (Text(), block)][1:])
