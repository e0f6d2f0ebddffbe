"""Reading `--prompts`. Rows need no answer here, so the reader's parsers and forms are driven directly."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files import decoding, formats, limits, sources, streams
from keeptune.inputs.files.encodings import Encodings
from keeptune.inputs.files.records import Reading, Record
from keeptune.inputs.forms import chat
from keeptune.inputs.forms.cells import FileFault, RowFault
from keeptune.inputs.forms.content import Cells
from keeptune.inputs.forms.detect import plain_name
from keeptune.inputs.forms.request import ColumnRequest
from keeptune.inputs.forms.survey import quoted
from keeptune.inputs.reader import Source
from keeptune.inputs.rows import Choice, Cloze, Content, Conversation, Labelled, Row, Skipped, Text
from keeptune.setup.settings import DataSettings

PromptSource = Source | Sequence[str] | None

_ANSWER_COLUMN, _STAND_IN = "completion", "?"
_OTHER_ANSWERS = "chosen", "rejected", "completions"
_SAID = "role", "content", "reasoning_content", "tool_calls"


@dataclass(frozen=True)
class Prompts:
    """Each row holds a text, or a conversation that ends where the model is to answer."""

    rows: list[Row]
    notes: list[str]

    def digest(self) -> str:
        content = [_asked(row.content) for row in self.rows]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _asked(content: Content) -> dict[str, Any]:
    """Runs store a hash of this, so it leaves out unset options, and the turns' ids, names and marks."""
    if not isinstance(content, Conversation):
        return vars(content)
    turns = [{key: turn[key] for key in _SAID if key in turn} for turn in content.messages]
    for turn in turns:
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
    options = {"options": content.options} if content.options else {}
    return {"messages": turns, "tools": content.tools} | options


class _Unanswered(ColumnRequest):
    """Takes a lone prompt column for a header."""

    def roles_filled(self, names: Iterable[Any]) -> int:
        return super().roles_filled([*names, _ANSWER_COLUMN])


def read_prompts(source: Source | Sequence[str], settings: DataSettings) -> Prompts:
    encodings = Encodings(settings.encoding)
    if isinstance(source, list | tuple):
        source = [{"text": row} if isinstance(row, str) else row for row in source]
    listed = isinstance(source, list)
    request = _Unanswered(settings.columns, None, strict=False)
    origin = sources.locate(source, encodings, request)
    rows, notes = [], []
    for part in origin.parts():
        reading = Reading("prompts" if listed else part.name, request)
        on_disk = isinstance(source, str | os.PathLike) and Path(part.name).expanduser().is_file()
        is_text = on_disk and formats.extension(Path(part.name)) in formats.TEXT
        records = [] if is_text else list(part.read(reading))
        if is_text or reading.format == "plain text":
            reading.notes.clear()
            records = list(_lines(reading, encodings))
        rows += [_row(record, reading.file, request) for record in records]
        notes += reading.notes
    if not rows:
        name = "The list of prompts" if listed else origin.name
        raise InputError(f"{name} is empty. Give at least one prompt: in a text file, one a line.")
    return Prompts(rows, [*origin.notes, *notes])


def _lines(reading: Reading, encodings: Encodings) -> Iterator[Record]:
    path = Path(reading.file).expanduser()
    encoding = decoding.checked_encoding(path, encodings, reading)
    with decoding.open_text(path, reading.file, encoding) as text:
        for number, line in enumerate(streams.lines(text, reading.file), 1):
            if line.strip():
                yield Record(number, {"text": line.strip()})


def _row(record: Record | Skipped, file: str, request: ColumnRequest) -> Row:
    """A faulty row is an error: every prompt is to be shown, and there are few enough to mend."""
    if isinstance(record, Skipped):
        raise InputError(f"{file}, line {record.line}: {record.reason}.")
    try:
        return Row(_question(_content(record.values, request)), file, record.line)
    except (RowFault, FileFault) as fault:
        raise InputError(f"{file}, line {record.line}: {fault}.") from None
    except limits.TooDeep:
        raise limits.too_deep(file, record.line) from None


def _content(cells: Mapping[Any, Any], request: ColumnRequest) -> Content:
    """The row as it would be trained on, with a stand-in for its answer."""
    values = {plain_name(name): cell for name, cell in cells.items()}
    layout = request.layout({*values, _ANSWER_COLUMN})
    if layout is None:
        raise RowFault(
            f"none of its columns ({quoted(cells)}) is a prompt; "
            "name one prompt, messages or text, or give --column prompt=NAME"
        )
    columns = dict(layout.columns)
    if columns.keys() & {"prompt", "messages"}:
        columns = {role: name for role, name in columns.items() if role not in _OTHER_ANSWERS}
    if name := columns.get("answer"):
        values[name] = _STAND_IN
    if name := columns.get("messages"):
        turns = chat.listed(values[name], f"'{name}'")
        values[name] = [*turns, {"role": "assistant", "content": _STAND_IN}]
    return layout.form.build(Cells(values, columns, request.ignored))


def _question(content: Content) -> Text | Conversation:
    match content:
        case Text():
            return content
        case Cloze():
            return Text(content.context)
        case Choice():
            return Text(content.query)
        case Labelled():
            turns = [{"role": "user", "content": "\n\n".join(filter(None, [content.text, content.pair]))}]
            return Conversation(turns)
        case Conversation():
            turns = list(content.messages)
            while turns and turns[-1]["role"] == "assistant":
                turns.pop()
            if not any(turn["role"] == "user" for turn in turns):
                raise RowFault("there is no user turn to answer; add one or remove the row")
            return Conversation(turns, content.tools, content.options)
