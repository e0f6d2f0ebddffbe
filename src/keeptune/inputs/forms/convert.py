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
from keeptune.inputs.forms.detect import fill, plain_name
from keeptune.inputs.forms.request import ColumnRequest
from keeptune.inputs.forms.survey import Survey, quoted
from keeptune.inputs.rows import Row, Skipped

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
        file = self._reading.file
        head = _head(records)
        sample = [item for item in head if isinstance(item, Record)]
        if not sample:
            if head and isinstance(first := head[0], Skipped):
                raise InputError(f"{file} has no row that can be read. Line {first.line}: {first.reason}.")
            return
        survey = Survey(sample, file, self._request)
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
        build = survey.layout.form.build
        for item in chain(head, records):
            if isinstance(item, Skipped):
                yield item
                continue
            try:
                cells = Cells(item.values, bind(tuple(item.values)))
                group = cells.optional("group").strip() if self._request.group else None
                yield Row(build(cells), file, item.line, group or None)
            except RowFault as fault:
                yield Skipped(file, item.line, str(fault))
            except FileFault as fault:
                raise InputError(f"{file}, line {item.line}: {fault}.") from None
            except limits.TooDeep:
                raise limits.too_deep(file, item.line) from None

    def _bind(self, survey: Survey, keys: tuple[Any, ...]) -> dict[str, Any]:
        """The key that plays each role in a row with these keys."""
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
        if self._request.group and self._request.group in present:
            columns["group"] = self._request.group
        return {role: by_name[name] for role, name in columns.items()}


def _head(records: Records) -> list[Record | Skipped]:
    head: list[Record | Skipped] = []
    usable = 0
    for item in records:
        head.append(item)
        usable += isinstance(item, Record)
        if usable == _SAMPLE_RECORDS or len(head) == _SAMPLE_ITEMS:
            break
    return head
