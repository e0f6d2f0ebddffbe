"""The README.md that travels with an exported model. It holds no row, no local path and no file's name."""

import json
import re
from collections.abc import Collection

from keeptune import hub
from keeptune.reporting import formats, leads, tables
from keeptune.reporting.blocks import Cell, Column, Table
from keeptune.reporting.privacy import is_hub_id, without_directories, without_file_names
from keeptune.runs.records import Result

# Whatever opens markup, HTML, maths or a table cell, and the colon that makes an address a link.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$#]|:(?=//)")
_SYSTEM_SECTION = re.compile(r"\n## System prompt\n\n.*\n\n(?:    .*\n)+")


def model_card(result: Result, files: Collection[str] = (), system: str | None = None) -> str:
    """`files` are the probes that took their names from files. `system` is the prompt that ships."""
    hub_base = hub.split(result.base)[0] if is_hub_id(result.base) else None
    adapter = result.export is not None and result.export.form == "adapter"
    result = without_file_names(without_directories(result), files)
    parts = [
        _front_matter(result, hub_base, adapter),
        f"# {_escape((hub_base or result.base).rpartition('/')[2])}, fine-tuned",
        f"{'A LoRA adapter for' if adapter else 'A fine-tune of'} {_escape(result.base)}, made with keeptune."
        f" {_escape(result.verdict.headline)}",
        *(
            f"**{name}:** {_escape(str(lead).replace(' -> ', ' → '))}."
            for name, lead in leads.opening(result).items()
        ),
        *(f"> **Fault ({fault.kind}):** {_escape(fault.message)}" for fault in result.faults),
        *_measurements(result),
        *_history(result),
        *_behaviour(result),
        "## Training",
        _table(Table(["Setting", "Value"], formats.settings(result))),
        *_usage(result, hub_base, adapter),
    ]
    return "\n\n".join(parts) + "\n" + _system_section(system)


def exported_card(card: str, precision: str, system: str | None) -> str:
    """A run's card, which its owner may have edited, for a copy that `export` made."""
    note = f"Its weights are in {precision}. The figures above were measured before it was exported."
    return f"{_SYSTEM_SECTION.sub('', card)}{_system_section(system)}\n## This copy\n\n{note}\n"


def _system_section(system: str | None) -> str:
    if not system:
        return ""
    # Nothing in an indented block is markup, and no line of it can end the block.
    lines = "".join(f"    {formats.printable(line)}\n" for line in system.splitlines())
    use = "Where the model has a chat template, that adds it to conversations that have none."
    return f"\n## System prompt\n\nThe model is meant to be used with this one. {use}\n\n{lines}"


def _front_matter(result: Result, hub_base: str | None, adapter: bool) -> str:
    tags = ["keeptune", *(["lora"] if result.training and result.training.lora else [])]
    fields = {
        **({"base_model": hub_base} if hub_base else {}),
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if _classifies(result) else "text-generation",
        "tags": tags,
    }
    # JSON is YAML, and its quoting is certain.
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items()), "---"])


def _measurements(result: Result) -> list[str]:
    heading = "## What it learned and what it kept"
    probes = formats.ordered_probes(result)
    if not probes:
        return [heading, "Neither learning nor forgetting was measured."]

    verdict = result.verdict
    sentences = [verdict.learned, verdict.lost]
    if result.budget:
        sentences.append(
            " ".join([f"Budget: {formats.budget_outcome(result.budget)}", *result.budget.reasons])
        )
    if result.steering:
        sentences.append(tables.steering(result.steering))
    rows: list[list[str | Cell]] = []
    for name, probe in probes:
        answers = ""
        if accuracy := probe.accuracy:
            answers = (
                f"{accuracy.before:.0%} → {accuracy.after:.0%}"
                f" ({accuracy.flips.right_to_wrong} lost, {accuracy.flips.wrong_to_right} gained)"
            )
        rows.append(
            [
                name,
                probe.role,
                f"{probe.items:,}{' (thin evidence)' if probe.thin else ''}",
                f"{probe.loss_before:.3f} → {probe.loss_after:.3f}",
                Cell(formats.signed(probe.change), aside=formats.interval(probe)),
                formats.percent(probe.perplexity_change),
                answers,
            ]
        )
    scored = Column("Accuracy", when=any(probe.accuracy for _, probe in probes))
    return [
        heading,
        "\n".join(f"- {_escape(sentence)}" for sentence in sentences if sentence),
        _table(Table(["Probe", "Role", "Rows", "Loss", "Change [95% interval]", "Perplexity", scored], rows)),
        "Loss is in nats per token. A change is after minus before, so"
        " learning is negative and forgetting is positive. Intervals are a paired bootstrap over rows."
        " Abilities that no probe covers were not measured.",
    ]


def _history(result: Result) -> list[str]:
    parts = []
    if result.repair:
        parts += ["## Repair", _escape(" ".join(tables.repair_notes(result, result.repair)))]
    if scores := tables.stage_scores(result.line):
        parts += ["## Score on each stage's job", _table(scores)]
    if result.line:
        parts += ["## Loss on what each stage taught", _table(tables.stage_losses(result.line))]
    if drift := result.drift:
        parts += [f"## Against {formats.since(drift)}", _escape(tables.drift_notes(drift))]
        parts.append(_table(tables.drift_probes(drift)))
        parts += [_table(tables.behaviour(drift.behaviour))] if drift.behaviour else []
    return parts


def _behaviour(result: Result) -> list[str]:
    if not (behaviour := result.behaviour):
        return []
    return [
        "## Behaviour",
        "Short greedy answers to keeptune's built-in prompts, scored by rule, before and after."
        " The p-value is from an exact McNemar test.",
        *([_table(tables.behaviour(behaviour))] if behaviour.passed else []),
        _escape(" ".join(tables.behaviour_notes(behaviour)).replace(" -> ", " → ")),
    ]


def _classifies(result: Result) -> bool:
    return bool(result.export and result.export.labels)


def _usage(result: Result, hub_base: str | None, adapter: bool) -> list[str]:
    loader = "AutoModelForSequenceClassification" if _classifies(result) else "AutoModelForCausalLM"
    loader = (result.export and result.export.loader) or loader
    imports = [f"from transformers import {loader}, AutoTokenizer"]
    load = [f"model = {loader}.from_pretrained(path)"]
    if adapter:
        imports.insert(0, "from peft import PeftModel")
        base = json.dumps(hub_base or "path/to/the/base/model")
        if revision := hub.commits().get(result.base) or hub.split(result.base)[1]:
            base += f", revision={json.dumps(revision)}"
        load = [
            f"base = {loader}.from_pretrained({base})",
            "model = PeftModel.from_pretrained(base, path)",
        ]
    code = [
        *imports,
        "",
        'path = "path/to/this/model"  # its folder, or its id on the hub',
        "tokenizer = AutoTokenizer.from_pretrained(path)",
        *load,
    ]
    if result.export and result.export.form == "k-adapter":
        code = ["import keeptune", "", 'model, tokenizer = keeptune.load("path/to/this/model")']
    parts = ["## Use", _python(code)]
    if result.export and (separator := result.export.prompt_separator):
        parts += [
            "Answers were trained with no chat template. End each prompt as it ended in training:",
            _python([f'inputs = tokenizer(prompt + {separator!r}, return_tensors="pt")']),
        ]
    return parts


def _python(lines: list[str]) -> str:
    return "\n".join(["```python", *lines, "```"])


def _table(table: Table) -> str:
    columns, rows = table.shown("page")
    lines = [
        [column.heading for column in columns],
        ["---"] * len(columns),
        *([_cell(cell) for cell in cells] for _, cells in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(cell: Cell) -> str:
    text = (f"{cell.text} ({cell.note})" if cell.note else cell.text).replace(" -> ", " → ")
    return f"{_escape(text)} {cell.aside}" if cell.aside else _escape(text)


def _escape(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(formats.printable(text).split()))
