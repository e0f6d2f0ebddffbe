"""Opening the user's data, probe files and prompts, as every command does. It imports nothing slow."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.files import formats, limits, sources, streams
from keeptune.inputs.files.records import Reading, Record
from keeptune.inputs.files.streams import Encodings
from keeptune.inputs.forms import chat
from keeptune.inputs.forms.cells import FileFault, RowFault
from keeptune.inputs.forms.content import Cells
from keeptune.inputs.forms.convert import quoted
from keeptune.inputs.forms.detect import ColumnRequest, plain_name
from keeptune.inputs.reader import Reader, ReadOptions, Source, Sources, open_sources
from keeptune.inputs.rows import Choice, Cloze, Content, Conversation, Labelled, Row, Skipped, Text
from keeptune.runs.records import BUILTIN_PREFIX, Manifest, Role
from keeptune.setup.settings import CheckSettings, DataSettings

# A file, "NAME=FILE", loaded rows, a list of those, or a mapping from names to them.
ProbeSources = Source | Sequence[Source] | Mapping[str, Source] | None

HELD_OUT, TRAINED_ON = "held-out", "trained-on"
PromptSource = Source | Sequence[str] | None
_ANSWER_COLUMN, _STAND_IN = "completion", "?"
_OTHER_ANSWERS = "chosen", "rejected", "completions"
_TURN_KEYS = "role", "content", "reasoning_content", "tool_calls"


@dataclass(frozen=True)
class ProbeFile:
    name: str
    role: Role
    reader: Reader


def open_data(source: Sources, settings: DataSettings, group_by: str | None = None) -> Reader:
    return open_sources(source, ReadOptions(settings.columns, group_by, settings.encoding))


def as_begun(requested: dict[str, Any], stored: Manifest) -> dict[str, Any]:
    """A run of release 0.1 guessed encodings and ignored unknown fields. To resume, it may now name them."""
    if "split" in stored.settings:
        return requested
    columns = {role: name for role, name in requested.get("columns", {}).items() if role != "ignore"}
    named = {
        "columns": columns or None,
        "encoding": stored.requested.get("encoding") and requested.get("encoding"),
    }
    return requested | named


def open_other(source: Source, settings: DataSettings) -> Reader:
    """Any file but the training data: --column applies only if it has those columns."""
    return Reader(source, ReadOptions(settings.columns, None, settings.encoding, strict=False))


def open_probe_files(learn: ProbeSources, keep: ProbeSources, settings: DataSettings) -> list[ProbeFile]:
    roles: tuple[tuple[Role, ProbeSources], ...] = ("learn", learn), ("keep", keep)
    entries = [(role, name, source) for role, given in roles for name, source in probe_entries(given)]
    stems = [name or _stem(source, role) for role, name, source in entries]
    reserved = [HELD_OUT, TRAINED_ON] if learn is None else []
    taken = Counter([*stems, *reserved])
    probes: dict[str, ProbeFile] = {}
    for (role, name, source), stem in zip(entries, stems, strict=True):
        if not name and taken[stem] > 1 and isinstance(source, str | os.PathLike):
            stem = f"{Path(source).absolute().parent.name}/{stem}"
        if stem in probes or stem.startswith(BUILTIN_PREFIX) or stem in reserved:
            raise InputError(f"The probe name {stem} is taken. Name each file, as in --eval-keep NAME=FILE.")
        probes[stem] = ProbeFile(stem, role, open_other(source, settings))
    return list(probes.values())


def probe_entries(given: Any) -> list[tuple[str | None, Source]]:
    if given is None:
        return []
    if isinstance(given, Mapping):
        return list(given.items())
    if isinstance(given, list | tuple) and not any(isinstance(entry, Mapping) for entry in given[:1]):
        return [pair for entry in given for pair in probe_entries(entry)]
    if isinstance(given, str) and "=" in given and not Path(given).exists():
        name, _, path = given.partition("=")
        return [(name or None, path)]
    return [(None, given)]


def _stem(source: Source, role: Role) -> str:
    if not isinstance(source, str | os.PathLike):
        return role
    return Path(source).absolute().name.lstrip(".").partition(".")[0] or role


@dataclass(frozen=True)
class Prompts:
    """Each row holds a text, or a conversation that ends where the model is to answer."""

    rows: list[Row]
    notes: list[str]

    def digest(self) -> str:
        content = [_hashed_content(row.content) for row in self.rows]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _hashed_content(content: Content) -> dict[str, Any]:
    """Runs store a hash of this, so it leaves out unset options, and the turns' ids, names and marks."""
    if not isinstance(content, Conversation):
        return vars(content)
    turns = [{key: turn[key] for key in _TURN_KEYS if key in turn} for turn in content.messages]
    for turn in turns:
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
    options = {"options": content.options} if content.options else {}
    return {"messages": turns, "tools": content.tools} | options


class _Unanswered(ColumnRequest):
    """Takes a lone prompt column for a header."""

    def roles_filled(self, names: Iterable[Any]) -> int:
        return super().roles_filled([*names, _ANSWER_COLUMN])


def open_prompts(prompts: PromptSource, settings: CheckSettings) -> Prompts | None:
    if prompts is None:
        if settings.answer_tokens:
            raise InputError("answer_tokens limits the answers to --prompts. Give some, or remove it.")
        return None
    if not settings.text:
        raise InputError("--prompts shows text, and --no-text forbids that. Leave out one of the two.")
    opened = read_prompts(prompts, settings)
    for note in opened.notes:
        progress.warn(note)
    return opened


def read_prompts(source: Source | Sequence[str], settings: DataSettings) -> Prompts:
    """These rows need no answer, so the reader's parsers and forms are driven directly."""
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
    encoding = streams.checked_encoding(path, encodings, reading)
    with streams.open_text(path, reading.file, encoding) as text:
        for number, line in enumerate(streams.lines(text, reading.file), 1):
            if line.strip():
                yield Record(number, {"text": line.strip()})


def _row(record: Record | Skipped, file: str, request: ColumnRequest) -> Row:
    """A faulty row is an error: every prompt is to be shown, and there are few enough to correct."""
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
