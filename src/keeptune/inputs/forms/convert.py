"""One file's records -> rows, in the form that most of its first records have."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files import limits
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.forms.cells import RowFault, TooDeep, as_text, is_blank
from keeptune.inputs.forms.content import Cells
from keeptune.inputs.forms.detect import KNOWN_NAMES, Layout, fill, find_layout, plain_name
from keeptune.inputs.rows import Row, Skipped

_SAMPLE_RECORDS = 20
_SAMPLE_ITEMS = 1_000  # Broken lines included: a file with no record among these is something else.
_PROSE_WORDS = 12
_NAMES_SHOWN = 20


@dataclass(frozen=True)
class ColumnRequest:
    """The user's `--column` and `--group-by`."""

    columns: Mapping[str, str]
    group_by: str | None
    strict: bool

    def mapped(self, names: set[str]) -> dict[str, str]:
        mapped = {plain_name(role): plain_name(column) for role, column in self.columns.items()}
        return mapped if self.strict else {role: name for role, name in mapped.items() if name in names}

    def layout(self, names: set[str]) -> Layout | None:
        layout = find_layout(names, self.mapped(names))
        return layout if layout or self.strict else find_layout(names, {})

    def is_header(self, cells: Sequence[str]) -> bool:
        return self.layout({plain_name(cell) for cell in cells}) is not None


class Converter:
    def __init__(self, reading: Reading, request: ColumnRequest) -> None:
        self.form_name = ""
        self._reading = reading
        self._request = request

    def rows(self, records: Records) -> Iterator[Row | Skipped]:
        head = _head(records)
        sample = [item for item in head if isinstance(item, Record)]
        if not sample:
            if head:
                first = head[0]
                assert isinstance(first, Skipped)
                raise InputError(
                    f"{first.file} has no row that can be read. Line {first.line}: {first.reason}."
                )
            return
        self._choose_layout(sample)
        # Rows nearly always have the same keys, so each distinct set is matched to roles once.
        bind = lru_cache(maxsize=256)(self._bind)
        file, build = self._reading.file, self._layout.form.build
        for item in chain(head, records):
            if isinstance(item, Skipped):
                yield item
                continue
            try:
                cells = Cells(item.values, bind(tuple(item.values)))
                group = as_text(cells.value("group"), "the group").strip() if self._group else ""
                yield Row(build(cells), file, item.line, group or None)
            except RowFault as fault:
                yield Skipped(file, item.line, str(fault))
            except TooDeep:
                raise limits.too_deep(file, item.line) from None

    def _choose_layout(self, sample: list[Record]) -> None:
        spelling = {plain_name(key): str(key).strip() for record in sample for key in record.values}
        where = f"{self._reading.file}, line {sample[0].line}"
        found = f"The columns found are {_quoted(spelling.values())}."
        request = self._request
        self._group = plain_name(request.group_by) if request.group_by else None
        if request.strict:
            wanted = {f"--column {role}={name}": name for role, name in request.columns.items()}
            if request.group_by:
                wanted[f"--group-by {request.group_by}"] = request.group_by
            for flag, name in wanted.items():
                if plain_name(name) not in spelling:
                    raise InputError(f"{where}: {flag} names a column that is not there. {found}")

        layouts = [request.layout({plain_name(key) for key in record.values}) for record in sample]
        votes = Counter((layout.form, layout.required) for layout in layouts if layout)
        if not votes:
            raise InputError(f"{where}: cannot tell which columns to use. {found} {self._cure(sample)}")
        winner = votes.most_common(1)[0][0]
        self._layout = max(
            (layout for layout in layouts if layout and (layout.form, layout.required) == winner),
            key=lambda layout: len(layout.columns),
        )
        mapped = request.mapped(set(spelling))
        self._mapped = mapped if set(mapped.values()) <= {name for _, name in self._layout.columns} else {}
        if request.strict:
            self._mapped = mapped
        self._spelling = spelling
        used = [name for _, name in self._layout.columns]
        self.form_name = "/".join(spelling[name] for name in used) + " rows"
        self._note_unused(sample, {*used, self._group})

    def _cure(self, sample: list[Record]) -> str:
        # The longest cells make the likeliest example.
        lengths = Counter[str]()
        for record in sample:
            lengths.update(
                {str(key): len(cell) for key, cell in record.values.items() if isinstance(cell, str)}
            )
        longest = [name for name, _ in lengths.most_common(2)] or ["NAME"]
        prompt, answer = [name for name in lengths if name in longest] if len(longest) == 2 else ["NAME"] * 2
        return (
            f"Name them, as in --column {_argument('prompt', prompt)} --column {_argument('answer', answer)} "
            f"for prompts and answers, or --column {_argument('text', longest[0])} for plain text. "
            "A table needs a header row."
        )

    def _note_unused(self, sample: list[Record], used: set[str | None]) -> None:
        unused = []
        for name, spelled in self._spelling.items():
            if name in used:
                continue
            cells = [
                cell for record in sample for key, cell in record.values.items() if plain_name(key) == name
            ]
            filled = [cell for cell in cells if not is_blank(cell)]
            prose = [cell for cell in filled if isinstance(cell, str) and cell.count(" ") >= _PROSE_WORDS]
            if filled and (name in KNOWN_NAMES or 2 * len(prose) > len(filled)):
                unused.append(spelled)
        if unused:
            self._reading.note(
                f"not used, though it looks like content: {_quoted(unused)}. "
                "Choose columns with --column ROLE=NAME."
            )

    def _bind(self, keys: tuple[Any, ...]) -> dict[str, Any]:
        """The key that plays each role in a row with these keys."""
        names = [plain_name(key) for key in keys]
        present = set(names)
        if missing := [self._spelling[name] for name in self._layout.required if name not in present]:
            if self._request.layout(present):
                raise RowFault(
                    f"the row has another form than the file's {self.form_name}; "
                    "rewrite it or move it to a file of its own"
                )
            raise RowFault(f"the row has no {_quoted(missing)}; add it or remove the row")

        # Required roles keep the file's columns. Optional ones may first appear in any row.
        form = self._layout.form
        columns = {role: name for role, name in self._layout.columns if role in form.required}
        own = fill(form, present, self._mapped)
        for role, name in own.columns if own else ():
            if role not in columns and name not in columns.values():
                columns[role] = name
        if self._group in present:
            columns["group"] = self._group
        return {role: self._key(name, keys, names) for role, name in columns.items()}

    def _key(self, name: str, keys: tuple[Any, ...], names: list[str]) -> Any:
        matches = [key for key, plain in zip(keys, names, strict=True) if plain == name]
        if len(matches) > 1:
            asked = [*self._request.columns.values(), self._request.group_by]
            exact = [key for key in matches if key in asked]
            if len(exact) != 1:
                raise RowFault(f"{_quoted(matches)} name the same column; rename or remove one")
            return exact[0]
        return matches[0]


def _head(records: Records) -> list[Record | Skipped]:
    head: list[Record | Skipped] = []
    usable = 0
    for item in records:
        head.append(item)
        usable += isinstance(item, Record)
        if usable == _SAMPLE_RECORDS or len(head) == _SAMPLE_ITEMS:
            break
    return head


def _quoted(names: Iterable[Any]) -> str:
    shown = [repr(str(name)[:60]) for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more if shown else "none"


def _argument(role: str, name: str) -> str:
    return f"{role}={name}" if name.isidentifier() else f'"{role}={name[:60]}"'
