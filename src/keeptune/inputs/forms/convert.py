"""One file's records -> rows, in the form that most of its first records have."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files import limits
from keeptune.inputs.files.records import Reading, Record, Records
from keeptune.inputs.forms.cells import FileFault, RowFault
from keeptune.inputs.forms.content import Cells
from keeptune.inputs.forms.detect import CONTINUED, Layout, fill, plain_name
from keeptune.inputs.forms.request import ColumnRequest
from keeptune.inputs.forms.spare import may_matter, screen
from keeptune.inputs.forms.survey import Survey, quoted
from keeptune.inputs.rows import Content, Preference, Row, Skipped

_SAMPLE_RECORDS = 20
_SAMPLE_ITEMS = 1_000  # Broken lines included: a file with no record among these is something else.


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
        survey = Survey(
            [Record(line, request.shaped(values, lists)) for line, values in sample], file, request
        )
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
        has_pairs = False
        for item in chain(head, records):
            if isinstance(item, Skipped):
                yield item
                continue
            try:
                values = request.shaped(item.values, lists)
                columns, spare = bind(tuple(values))
                cells = Cells(values, columns, request.ignored)
                content = _content(survey.layout, cells, spare)
                if isinstance(content, Preference) and not has_pairs:
                    has_pairs, fate = True, "trained" if request.strict else "used"
                    self._reading.note(
                        f"it has preference pairs. The chosen answer is {fate}, and the rejected one is not."
                    )
                group = cells.optional("group").strip() if request.group else None
                yield Row(content, file, item.line, group or None)
            except RowFault as fault:
                yield Skipped(file, item.line, str(fault))
            except FileFault as fault:
                raise InputError(f"{file}, line {item.line}: {fault}.") from None
            except limits.TooDeep:
                raise limits.too_deep(file, item.line) from None

    def _bind(self, survey: Survey, keys: tuple[Any, ...]) -> tuple[dict[str, Any], list[Any]]:
        """The key that plays each role in a row with these keys, and the other keys that may matter."""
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
        # `--column text=NAME` alone asks for that text, whatever else the file has.
        screened = keys if self._request.obeys_marks and set(layout.mapped) != {"text"} else ()
        used = dict(own.columns).values()
        spare = [key for key in screened if may_matter(key) and plain_name(key) not in used]
        if "gold" in columns:
            # These give the right choice once more, where 0 is the first.
            spare = [key for key in spare if plain_name(key) not in ("label", "correct")]
        return {role: by_name[name] for role, name in columns.items()}, spare


def _content(layout: Layout, cells: Cells, spare: list[Any]) -> Content:
    if spare:
        roles = layout.form.required
        answered = not roles.keys() & {"text", "subject", "question"}
        screen({key: cells.values[key] for key in spare}, None if answered else cells.optional("text"))
    return layout.form.build(cells)


def _head(records: Records) -> list[Record | Skipped]:
    head: list[Record | Skipped] = []
    usable = 0
    for item in records:
        head.append(item)
        usable += isinstance(item, Record)
        if usable == _SAMPLE_RECORDS or len(head) == _SAMPLE_ITEMS:
            break
    return head
