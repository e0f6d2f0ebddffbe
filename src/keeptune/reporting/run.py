"""The report of a run of `tune`, `check` or `repair`, and of several runs side by side."""

import math
from typing import Any
from urllib.parse import quote

from keeptune.errors import listed
from keeptune.reporting import formats, leads, quotes, tables
from keeptune.reporting.blocks import (
    Box,
    Cell,
    Content,
    Custom,
    Details,
    Figure,
    Heading,
    Notice,
    Pairs,
    Paragraph,
    Section,
    Table,
    folded,
    in_terminal,
    marked,
    on_page,
    settings_section,
    table_key,
)
from keeptune.reporting.knowledge import knowledge_section
from keeptune.reporting.privacy import without_text
from keeptune.reporting.report import Report
from keeptune.reporting.rows import rows_section
from keeptune.reporting.served import served_notice, served_section
from keeptune.runs.records import Result, RunData, TaskScore

_UNITS = "Loss is in nats per token, lower is better; PPL is perplexity."
_LINES_LISTED = 20
_THIN = "* Thin evidence: too few rows or tokens to trust the interval."


def render_page(run_data: RunData, *, text: bool = True) -> str:
    """report.html. With `text=False` it holds none of the user's text, and can be shared."""
    return run_report(run_data, text=text).html()


def render_comparison(runs: dict[str, RunData]) -> str:
    return comparison_report(runs).html()


def summary(result: Result, *, answers: bool = False) -> Report:
    """For the terminal, which needs only the result."""
    return run_report(RunData(result=result), answers=answers)


def side_by_side(results: dict[str, Result]) -> Report:
    return comparison_report({name: RunData(result=result) for name, result in results.items()})


def run_report(data: RunData, *, text: bool = True, answers: bool = False) -> Report:
    """With `answers`, the terminal too shows the answers to the user's prompts."""
    data = data if text else without_text(data)
    result, verdict = data.result, data.result.verdict
    advice = [_budget(result), Notice("What next", verdict.advice, label="Next")]
    opening = [
        Paragraph(lead.label, name, tone=lead.tone, figure=lead.figure)
        for name, lead in leads.opening(result).items()
    ]
    closing = [
        Paragraph(verdict.learned, "Learned"),
        Paragraph(verdict.lost, "Lost"),
        Paragraph(" ".join(tables.repair_notes(result, result.repair) if result.repair else []), "Repair"),
        Paragraph(" ".join(tables.stress_notes(result.stress) if result.stress else []), "Stress"),
    ]
    left_out = Paragraph(
        "Text was left out of this report. Rows of the owner’s files appear by probe and line, with their "
        "figures only."
    )
    quizzed = result.knowledge and result.knowledge.has_text
    bare = not text or (not quizzed and any(not item.pieces for item in data.items))
    base, *settings = formats.settings(result)
    return Report(
        verdict.headline,
        lead=[
            served_notice(result.served),
            tables.faults(result.faults),
            in_terminal(opening),
            on_page(_drift_notice(result)),
            on_page(Box("pair", _outcomes(result)), advice, left_out if bare else None),
        ],
        body=[
            _task(result.task) if result.task else None,
            knowledge_section(result.knowledge),
            quotes.spillover_section(result.spillover) if result.spillover else None,
            rows_section(result.rows) if result.rows else None,
            on_page(_repair(result)),
            _stages(result),
            on_page(lambda: _training({"": data}), lambda: _forests({"": result})),
            in_terminal(_probes(result)),
            _stress(result),
            _behaviour(data),
            on_page(_drift(result)),
            served_section(result.served),
            _lm_eval(result),
            quotes.prompts_section(result) if answers else on_page(quotes.prompts_section(result)),
            on_page(
                quotes.row_sections(data),
                quotes.flips_section(data),
                quotes.generations_section({"After": data}),
            ),
            settings_section("The run", [base, ("Tuned model", result.tuned), *settings]),
            in_terminal(closing, _drift_notice(result, always=True), advice),
        ],
        command=result.command,
        subject=[result.base, *(["on", result.training.data] if result.training else ["→", result.tuned])],
        warnings=result.warnings,
        warnings_about="during the run",
        tone=formats.verdict_tone(result),
    )


def comparison_report(runs: dict[str, RunData]) -> Report:
    """Runs on the same probes. Each links to its own report, in the folder of its name."""
    results = {name: run.result for name, run in runs.items()}
    verdicts: list[Content] = []
    cards: list[Content] = []
    for name, result in results.items():
        headline = Paragraph(result.verdict.headline, name, "headline", formats.verdict_tone(result))
        verdict = [headline, tables.faults(result.faults)]
        title = Custom("run_title", {"name": name, "link": f"{quote(name, safe='')}/report.html"})
        verdicts.append(verdict)
        cards.append(Box("", [Box("", [title, verdict, _budget(result)]), _outcomes(result)]))

    compared = leads.compared(results)
    figures: list[list[str | Cell]] = [
        [Cell(name, note=f"% {label}"), *(Cell(one.figure, one.tone) if one else "-" for one in row)]
        for name, label, row in compared
    ]
    thin = any(probe.thin for result in results.values() for _, probe in formats.ordered_probes(result))
    notes = [_UNITS, "Each change is given with the wider side of its 95% interval.", *[_THIN] * thin]
    probes = tables.compared_probes(results)
    settings = [Box("", [Heading(name), Pairs(formats.settings(one))]) for name, one in results.items()]
    return Report(
        f"{' and '.join(runs)}, side by side",
        lead=[
            in_terminal(verdicts),
            Table(["Before -> after", *runs], figures, id="compared"),
            [table_key(f"{name}: % {label}.") for name, label, _ in compared],
            quotes.shared_answers(results),
            on_page(Box("pair runs", cards)),
        ],
        body=[
            in_terminal(probes, list(map(table_key, notes))) if probes else None,
            on_page(lambda: _training(runs), lambda: _forests(results), quotes.generations_section(runs)),
            on_page(Section("The runs", Box("pair", settings), id="settings")),
        ],
        subject=[", ".join(dict.fromkeys(result.base for result in results.values()))],
    )


def _outcomes(result: Result) -> Content:
    verdict = result.verdict
    sides = [
        ("Learning", verdict.learning, leads.learning(result), verdict.learned),
        ("Forgetting", verdict.retention, leads.forgetting(result), verdict.lost),
    ]
    return [
        Custom("outcome", {"title": title, "state": state, "lead": lead, "sentence": sentence})
        for title, state, lead, sentence in sides
    ]


def _budget(result: Result) -> Content:
    steering = Paragraph(tables.steering(result.steering), "Budget", "notes") if result.steering else None
    if not (budget := result.budget):
        return steering
    outcome, tone = formats.budget_outcome(budget), formats.budget_tone(budget)
    return [Notice("Budget", outcome, budget.reasons, tone, css="budget"), steering]


def _task(task: TaskScore) -> Section:
    if not (margins := task.margins):
        return quotes.task_section(task)
    intro = marked(
        "A model prefers the answer that it gives the higher probability. Of <bdi>{}</bdi>, that is the "
        "chosen one in <b>{}</b> of the pairs. {}",
        task.probe,
        formats.typeset(formats.share_change(task)),
        formats.typeset(" ".join(tables.score_notes(task))),
    )
    notes = (
        f"The margin grew in {margins.widened:.0%} of the pairs, which is the reward accuracy. "
        f"The chosen answer lost probability in {margins.chosen_fell:.0%}."
    )
    lines = listed([str(miss.line) for miss in task.wrong], _LINES_LISTED) if task.wrong else ""
    wrong = Paragraph(lines and f"Lines where it prefers the rejected answer: {lines}.", style="notes")
    content: Content = [tables.margins(margins), Paragraph(notes, style="notes"), on_page(wrong)]
    return Section("The preferences", content, intro, "task")


def _repair(result: Result) -> Content:
    if not (repair := result.repair):
        return None
    intro = " ".join([*tables.repair_notes(result, repair), "Each figure is a change from the base model."])
    content: list[Content] = [Paragraph(intro), tables.repair_probes(result, repair)]
    if repair.edits:
        caution = Paragraph("Measured on the rows that steered the choice, not on the probes.")
        content += [Heading("The edits tried"), caution, tables.edits(repair)]
    return Section("The repair", content, id="repair")


def _stages(result: Result) -> Content:
    intro = (
        "A row is what one stage taught: just before that stage, and after it and each later one. "
        "The gain is the fall of loss in its own stage."
    )
    if scores := tables.stage_scores(result.line):
        intro += " A score is the share of greedy answers that are exactly right, or their F1."
    content = [scores, tables.stage_losses(result.line)] if result.line else None
    return Section("Stage by stage", content, intro, "line") if content else None


def _drift_notice(result: Result, always: bool = False) -> Content:
    """The verdict is on this stage alone, and so cannot show what has added up."""
    if not (drift := result.drift) or not (always or formats.has_drifted(result)):
        return None
    text = f"Against {formats.since(drift)}: {drift.retention}. {tables.drift_notes(drift)}"
    return Notice(
        "Over all stages", text, tone="bad" if formats.has_drifted(result) else "flat", label="In all"
    )


def _drift(result: Result) -> Content:
    if not (drift := result.drift):
        return None
    intro = (
        f"Elsewhere, before means the last stage. Here it means {formats.since(drift)}, on the rows and "
        f"prompts that both were measured on. {tables.drift_notes(drift)}"
    )
    content = [tables.drift_probes(drift), tables.behaviour(drift.behaviour) if drift.behaviour else None]
    return Section(f"Against {formats.since(drift)}", content, intro, "drift")


def _training(runs: dict[str, RunData]) -> Section:
    """A run that is not being compared has no name."""
    from keeptune.reporting import charts  # matplotlib is slow to import, and the terminal has no use for it

    drawn = charts.run_charts(runs[""]) if "" in runs else charts.comparison_charts(runs)
    intro = (
        "Probes are followed on a small fixed sample, so a curve can end a little way from the final figure. "
        "Each chart has its own scale."
    )
    followed = any(run.curve for run in runs.values())
    return Section(
        "Over training", Box("pair charts", list(map(Figure, drawn))), intro * followed, "training"
    )


def _forests(results: dict[str, Result]) -> Section:
    """A table of intervals for each role, on its own scale: learning is often 100 times the forgetting."""
    from keeptune.reporting.charts import Scale

    budgets = {result.budget.limit if result.budget else None for result in results.values()}
    limit = budgets.pop() if len(budgets) == 1 else None
    forests: list[dict[str, Any]] = []
    for role in formats.ROLES:
        rows = []
        for name, probes in formats.aligned_probes(list(results.values())):
            runs = [(run, probe) for run, probe in zip(results, probes, strict=True) if probe]
            if runs[0][1].role == role:
                rows.append((name, runs))
        if shown := [probe for _, runs in rows for _, probe in runs]:
            mark = math.log1p(limit) if limit is not None and role == "keep" else None
            scale, answered = Scale.around(shown, mark), any(probe.accuracy for probe in shown)
            forests.append({"role": role, "rows": rows, "scale": scale, "budget": mark, "answered": answered})
    intro = (
        "The change of loss, in nats per token, with its 95% interval. Left of zero is better, right is "
        "worse. A change is grey when its interval includes zero, or when the evidence is thin (a hollow "
        "dot)."
    )
    if any(forest["budget"] is not None for forest in forests):
        intro += " The dashed line is the budget, on the rows that it applies to."
    return Section("Probe by probe", [Custom("forest", forest) for forest in forests], intro, "probes")


def _probes(result: Result) -> Content:
    probes = formats.ordered_probes(result)
    notes = {
        _UNITS: probes,
        "Flips are answers that went right->wrong / wrong->right.": any(one.accuracy for _, one in probes),
        _THIN: any(one.thin for _, one in probes),
    }
    return [tables.probes(probes), [table_key(note) for note, applies in notes.items() if applies]]


def _stress(result: Result) -> Content:
    if not result.stress:
        return None
    losses, accuracies = tables.survival(result, result.stress)
    note = (
        "The gain is the fall of loss from the base to the tuned model. With 100% left nothing was erased; "
        "with 0% the loss is the base’s again, and below that it is worse. The verdict does not rest on this."
    )
    answers = [on_page(Heading("Answers")), accuracies] if accuracies else None
    content = [losses, answers, on_page(Paragraph(note, style="notes"))]
    return Section(
        "What survives more training", content, " ".join(tables.stress_notes(result.stress)), "stress"
    )


def _behaviour(data: RunData) -> Content:
    if not (behaviour := data.result.behaviour):
        return None

    def flipped(title: str, id: str, shown: int, now_passing: bool) -> Content:
        replies = quotes.flipped_replies(data, now_passing=now_passing)
        cards = [quotes.before_and_after(", ".join(rules), reply) for rules, reply in replies]
        return Box("", [Heading(title, len(cards)), folded(cards, shown)], id) if cards else None

    intro = (
        "Short greedy answers to built-in prompts, scored by rule. The rules judge an answer’s form, not its "
        "truth. Each answer is cut off once its rule is decided."
    )
    content: Content = [
        tables.behaviour(behaviour),
        Paragraph(
            " ".join(tables.behaviour_notes(behaviour)), "" if behaviour.passed else "Answers", "notes"
        ),
        on_page(
            flipped("Passed → failed", "now-failing", 4, now_passing=False),
            flipped("Failed → passed", "now-passing", 2, now_passing=True),
        ),
    ]
    return Section("Behaviour", content, intro, "behaviour")


def _lm_eval(result: Result) -> Section:
    results = result.lm_eval or {}

    def documents(way: str, numbers: list[int]) -> Paragraph:
        return Paragraph(f"{way}: {', '.join(map(str, numbers)) or 'none'}.", style="notes")

    flipped = [
        Details(
            marked("The documents of <bdi>{}</bdi> that flipped", name),
            [documents("Right → wrong", task.lost), documents("Wrong → right", task.gained)],
        )
        for name, task in results.items()
        if task.lost or task.gained
    ]
    content = [
        on_page(tables.tasks(results, parts=True)),
        in_terminal(tables.tasks(results, parts=False)),
        Paragraph(" ".join(tables.task_notes(results)), style="notes"),
        flipped,
    ]
    intro = (
        "Both models met the same documents. A group is judged as a whole, with its tasks’ documents pooled."
    )
    return Section("lm-eval tasks", content, intro, "lm-eval")
