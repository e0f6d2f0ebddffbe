"""One file's records as rows, in the form that most of its first records have."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files import limits
from keeptune.inputs.files.json_rows import Number
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.forms import chat
from keeptune.inputs.forms.cells import FileFault, RowFault, flag, is_blank
from keeptune.inputs.forms.content import Cells
from keeptune.inputs.forms.detect import (
    CONTINUED,
    KNOWN_NAMES,
    REFERENCES,
    SYNONYMS,
    ColumnRequest,
    Layout,
    fill,
    plain_name,
)
from keeptune.inputs.forms.fields import (
    as_bool,
    bare_name,
    check_extra_columns,
    may_affect_loss,
    refuse_unsupported,
)
from keeptune.inputs.rows import Content, Row, Skipped

_PROSE_WORDS = 12
_NAMES_SHOWN = 20
_CONTENT = "rationale", "documents"

_SAMPLE_RECORDS = 20
_SAMPLE_ITEMS = 1_000  # Broken lines included: a file with no record among these is something else.

# Such a column may hold, or point at, answers that must not be learned.
_JUDGING = re.compile(
    "reject|chosen|prefer|bad|good|wrong|correct|worse|better|best|worst|negative|positive|los[ei]|win|"
    "score|rating|rank|vote|safe"
)
_NUMBERED = re.compile(r"_?(?:\d+|_[a-z])$")
_IDENTIFIER = re.compile(r"(?:.*_)?(?:id|uuid|url|date|time)|source|split")
_SPEAKER = "role", "from", "speaker", "sender"
_A_TURN_A_ROW = (
    'If each row is one turn, put those of a chat into one row, as {"messages": [TURN, ...]}. Otherwise: '
)
_IN_GENERAL = (
    "Name them with --column ROLE=NAME, where ROLE is prompt and answer, chosen and rejected for two answers "
    "to a prompt, messages for turns, or text. Several names, with commas between, make one JSON answer. "
    "A table needs a header row."
)


class Survey:
    """The layout of a file's first records. `spelling` maps each plain name to the file's own spelling."""

    def __init__(self, sample: list[Record], file: str, request: ColumnRequest) -> None:
        self._rows = [{plain_name(key): cell for key, cell in record.values.items()} for record in sample]
        self.spelling = {plain_name(key): str(key).strip() for row in sample[::-1] for key in row.values}
        self._where = f"{file}, line {sample[0].line}"
        self._request = request
        self.layout = self._commonest_layout()
        self._used = {name for _, name in self.layout.columns}
        self._check_synonyms()

    def form_name(self) -> str:
        return "/".join(spelled for name, spelled in self.spelling.items() if name in self._used) + " rows"

    def unused_content(self) -> list[str]:
        """Columns with no role that have a known name, or hold prose."""
        unused = []
        for name in self.spelling.keys() - self._used - {self._request.group, "file"}:
            cells = self._cells(name)
            if may_affect_loss(name) and all(as_bool(cell) is not None for cell in cells):
                continue
            prose = [cell for cell in cells if isinstance(cell, str) and cell.count(" ") >= _PROSE_WORDS]
            if cells and (name in KNOWN_NAMES or name in _CONTENT or 2 * len(prose) > len(cells)):
                unused.append(self.spelling[name])
        return sorted(unused)

    def padded(self) -> list[str]:
        """Columns in use with a space on both sides of a cell. One side alone is often meant."""
        return sorted(
            self.spelling[name]
            for name in self._used
            if any(isinstance(cell, str) and cell[0] == cell[-1] == " " for cell in self._cells(name))
        )

    def _cells(self, name: str) -> list[Any]:
        return [row[name] for row in self._rows if not is_blank(row.get(name))]

    def _commonest_layout(self) -> Layout:
        found = f"The columns found are {quoted(self.spelling.values())}."
        if unmet := self._request.unmet(self.spelling):
            raise InputError(f"{self._where}: {unmet} names a column that is not there. {found}")
        layouts = [layout for row in self._rows if (layout := self._request.layout(set(row)))]
        if layouts:
            winner = Counter((layout.form, layout.required) for layout in layouts).most_common(1)[0][0]
            winners = (layout for layout in layouts if (layout.form, layout.required) == winner)
            layout = max(winners, key=lambda layout: len(layout.columns))
            is_doubtful = layout.required == ("contents",) and not layout.mapped
            if not is_doubtful or any(map(_holds_turns, self._cells("contents"))):
                return self._continued(layout) or layout
        columns = {spelled: self._cells(name) for name, spelled in self.spelling.items()}
        try:
            for column, cells in columns.items():
                refuse_unsupported(column, next(iter(cells), None))
        except FileFault as fault:
            raise InputError(f"{self._where}: {fault}.") from None
        advice = self._request.advice or _column_advice(columns)
        raise InputError(f"{self._where}: cannot tell which columns to use. {found} {advice}")

    def _continued(self, layout: Layout) -> Layout | None:
        """Chats that all stop before an answer are prompts, if another column has the answers."""
        name = dict(layout.columns).get("messages")
        if not name or {"chosen", "completions"} & dict(layout.columns).keys():
            return None
        other = fill(CONTINUED, set(self.spelling), layout.mapped)
        if not other or len(other.required) < 2:
            return None
        # An agent's trace may end with a tool's result, with the reference answer in another column.
        endings = [["assistant"]] + [["tool"]] * (other.required[1] in REFERENCES)
        for cell in self._cells(name):
            with suppress(RowFault, FileFault, limits.TooDeep):
                if [turn["role"] for turn in chat.read_turns(cell, name)[-1:]] in endings:
                    return None
        return other

    def _check_synonyms(self) -> None:
        for role, name in self.layout.columns:
            synonyms = SYNONYMS.get(role, ())
            if name not in synonyms or name in self.layout.mapped.values():
                continue
            for other in synonyms:
                if other not in self._used and self._cells(other) not in ([], self._cells(name)):
                    first, second = self.spelling[name], self.spelling[other]
                    raise InputError(
                        f"{self._where}: the columns are ambiguous: both {first!r} and {second!r} could "
                        f"be the {role}. Choose with {flag(role, first)} or {flag(role, second)}."
                    )


def quoted(names: Iterable[Any]) -> str:
    shown = [repr(str(name)[:60]) for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN:,} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more if shown else "none"


class Converter:
    """`form_name` stays empty if the file has no records."""

    def __init__(self, reading: Reading, request: ColumnRequest) -> None:
        self.form_name = ""
        self._reading, self._request = reading, request

    def describe(self) -> str:
        return f"{self._reading.describe()}, {self.form_name}"

    def rows(self, records: Records) -> Iterator[Row | Skipped]:
        file, request = self._reading.file, self._request
        head = _head(records)
        sample = [item for item in head if isinstance(item, Record)]
        if not sample:
            if head and isinstance(first := head[0], Skipped):
                raise InputError(f"{file} has no row that can be read. Line {first.line}: {first.reason}.")
            return
        lists = request.lists_among({plain_name(key) for record in sample for key in record.values})
        shaped = [Record(line, request.shaped(values, lists)) for line, values in sample]
        survey = Survey(shaped, file, request)
        self.form_name = survey.form_name()
        if unused := survey.unused_content():
            self._reading.note(
                f"not used, though it looks like content: {quoted(unused)}. "
                "Choose columns with --column ROLE=NAME."
            )
        if padded := survey.padded():
            self._reading.note(
                f"the spaces around cells of {quoted(padded)} are kept. Remove any that are not meant."
            )

        # Rows nearly always have the same keys, so each distinct set is matched to roles once.
        bind = lru_cache(maxsize=256)(partial(self._bind, survey))
        for item in chain(head, records):
            if isinstance(item, Skipped):
                yield item
                continue
            try:
                values = request.shaped(item.values, lists)
                columns, extra_columns = bind(tuple(values))
                cells = Cells(values, columns, request.ignored)
                content = _content(survey.layout, cells, extra_columns)
                group = cells.optional("group").strip() if request.group else None
                yield Row(content, file, item.line, group or None, _title(cells))
            except RowFault as fault:
                yield Skipped(file, item.line, str(fault))
            except FileFault as fault:
                raise InputError(f"{file}, line {item.line}: {fault}.") from None
            except limits.TooDeep:
                raise limits.too_deep(file, item.line) from None

    def _bind(self, survey: Survey, keys: tuple[Any, ...]) -> tuple[dict[str, Any], list[Any]]:
        """The key for each role in a row with these keys, and the other keys that may affect the loss."""
        layout, by_name = survey.layout, {plain_name(key): key for key in keys}
        present = set(by_name)
        if missing := [survey.spelling[name] for name in layout.required if name not in present]:
            if self._request.layout(present):
                raise RowFault(
                    f"the row has another form than the file's {self.form_name}; "
                    "rewrite it or move it to a file of its own"
                )
            raise RowFault(f"the row has no {quoted(missing)}; add it or remove the row")
        if len(by_name) < len(keys) and (clash := self._request.clash(keys)):
            raise RowFault(f"{quoted(clash)} name the same column; rename or remove one")

        # Optional columns may first appear in any row.
        own = fill(layout.form, present, layout.mapped)
        assert own, "the form took these mapped columns when the layout was chosen"
        if extra := [by_name[name] for name in own.required if name not in layout.required]:
            raise RowFault(
                f"the row has {quoted(extra)}, which the file's other rows lack; remove or rename it"
            )
        columns = dict(own.columns)
        # Any one chat may stop before its answer, and have that in a column.
        if "messages" in columns and (answers := [n for n in CONTINUED.required["answer"] if n in present]):
            columns["continuation"] = answers[0]
        if self._request.group and self._request.group in present:
            columns["group"] = self._request.group
        if "title" in present and "title" not in dict(own.columns).values():
            columns["title"] = "title"
        # `--column text=NAME` alone asks for that text, whatever else the file has.
        screened = keys if self._request.obeys_loss_markers and set(layout.mapped) != {"text"} else ()
        used = dict(own.columns).values()
        extra_columns = [key for key in screened if may_affect_loss(key) and plain_name(key) not in used]
        if "gold" in columns:
            # These give the right choice once more, where 0 is the first.
            extra_columns = [key for key in extra_columns if plain_name(key) not in ("label", "correct")]
        return {role: by_name[name] for role, name in columns.items()}, extra_columns


def _content(layout: Layout, cells: Cells, extra_columns: list[Any]) -> Content:
    if extra_columns:
        answered = not layout.form.required.keys() & {"text", "subject", "question"}
        extra = {key: cells.values[key] for key in extra_columns}
        check_extra_columns(extra, None if answered else cells.optional("text"))
    return layout.form.build(cells)


def _title(cells: Cells) -> str:
    """Most commands have no use for it, so a title that is no text is no fault."""
    title = cells.value("title")
    return " ".join(str(title).split()) if isinstance(title, str | int) else ""


def _head(records: Records) -> list[Record | Skipped]:
    head: list[Record | Skipped] = []
    usable = 0
    for item in records:
        head.append(item)
        usable += isinstance(item, Record)
        if usable == _SAMPLE_RECORDS or len(head) == _SAMPLE_ITEMS:
            break
    return head


def _column_advice(columns: Mapping[str, list[Any]]) -> str:
    """For unknown columns, given their first non-empty cells. It suggests names only where that is safe."""
    if any(plain_name(name) in _SPEAKER for name in columns):
        return _A_TURN_A_ROW + _IN_GENERAL
    flags = _flags(columns)
    return f"Name them, as in {flags}. A table needs a header row." if flags else _IN_GENERAL


def _flags(columns: Mapping[str, list[Any]]) -> str | None:
    filled = {name: cells for name, cells in columns.items() if cells}
    stems = [_NUMBERED.sub("", plain_name(name)) for name in filled]
    judged = any(_JUDGING.search(bare_name(name)) or may_affect_loss(name) for name in filled)
    has_verdicts = any(isinstance(cell, bool) for cells in filled.values() for cell in cells)
    if judged or has_verdicts or len(set(stems)) < len(stems) or any(len(name) > 60 for name in filled):
        return None
    if nested := [name for name, cells in filled.items() if any(map(_is_nested, cells))]:
        is_chat = len(nested) == 1 and all(map(_is_chat, filled[nested[0]]))
        return f"{flag('messages', nested[0])} for turns" if is_chat else None
    texts = [name for name, cells in filled.items() if _is_text(name, cells)]
    if len(texts) == 1:
        return f"{flag('text', texts[0])} for plain text"
    if len(texts) != 2:
        return None
    backwards = plain_name(texts[0]) in SYNONYMS["answer"] or plain_name(texts[1]) in SYNONYMS["prompt"]
    prompt, answer = reversed(texts) if backwards else texts
    return f"{flag('prompt', prompt)} {flag('answer', answer)} for prompts and answers"


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, list | tuple | Mapping) or _holds_turns(cell)


def _holds_turns(cell: Any) -> bool:
    try:
        return chat.holds_turns(cell)
    except limits.TooDeep:
        return True  # reading its row then refuses it, with the line


def _is_chat(cell: Any) -> bool:
    try:
        return any(turn["role"] == "assistant" for turn in chat.read_turns(cell, ""))
    except (RowFault, FileFault, limits.TooDeep):
        return False


def _is_text(name: str, cells: list[Any]) -> bool:
    words = [cell for cell in cells if isinstance(cell, str) and not isinstance(cell, Number)]
    return not _IDENTIFIER.fullmatch(plain_name(name)) and any(
        as_bool(cell) is None and any(map(str.isalpha, cell)) for cell in words
    )
