"""What a file's first records say about it: its layout, or why it has none."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files import limits
from keeptune.inputs.files.records import Record
from keeptune.inputs.forms import chat
from keeptune.inputs.forms.cells import FileFault, RowFault, flag, is_blank
from keeptune.inputs.forms.cures import cure
from keeptune.inputs.forms.detect import CONTINUED, KNOWN_NAMES, REFERENCES, RIVALS, Layout, fill, plain_name
from keeptune.inputs.forms.marks import truth
from keeptune.inputs.forms.request import ColumnRequest
from keeptune.inputs.forms.spare import may_matter, refuse_unread

_PROSE_WORDS = 12
_NAMES_SHOWN = 20
_CONTENT = "rationale", "documents"


class Survey:
    """`spelling` gives each column's name as the file writes it, by its plain name."""

    def __init__(self, sample: list[Record], file: str, request: ColumnRequest) -> None:
        self._rows = [{plain_name(key): cell for key, cell in record.values.items()} for record in sample]
        self.spelling = {plain_name(key): str(key).strip() for row in sample[::-1] for key in row.values}
        self._where = f"{file}, line {sample[0].line}"
        self._request = request
        self.layout = self._commonest_layout()
        self._used = {name for _, name in self.layout.columns}
        self._check_rivals()

    def form_name(self) -> str:
        return "/".join(spelled for name, spelled in self.spelling.items() if name in self._used) + " rows"

    def unused_content(self) -> list[str]:
        """Columns with no role that have a known name, or hold prose."""
        unused = []
        for name in self.spelling.keys() - self._used - {self._request.group, "file"}:
            cells = self._cells(name)
            if may_matter(name) and all(truth(cell) is not None for cell in cells):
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
            if (
                layout.required != ("contents",)
                or layout.mapped
                or any(map(chat.holds_turns, self._cells("contents")))
            ):
                return self._continued(layout) or layout
        columns = {spelled: self._cells(name) for name, spelled in self.spelling.items()}
        try:
            for column, cells in columns.items():
                refuse_unread(column, next(iter(cells), None))
        except FileFault as fault:
            raise InputError(f"{self._where}: {fault}.") from None
        raise InputError(f"{self._where}: cannot tell which columns to use. {found} {cure(columns)}")

    def _continued(self, layout: Layout) -> Layout | None:
        """Chats that all stop before an answer are prompts, if another column has the answers."""
        name = dict(layout.columns).get("messages")
        if not name or {"chosen", "completions"} & dict(layout.columns).keys():
            return None
        other = fill(CONTINUED, set(self.spelling), layout.mapped)
        if not other or len(other.required) < 2:
            return None
        # An agent's work may end with a tool's result, beside the answer that it was marked against.
        endings = [["assistant"]] + [["tool"]] * (other.required[1] in REFERENCES)
        for cell in self._cells(name):
            with suppress(RowFault, FileFault, limits.TooDeep):
                if [turn["role"] for turn in chat.read_turns(cell, name)[-1:]] in endings:
                    return None
        return other

    def _check_rivals(self) -> None:
        for role, name in self.layout.columns:
            rivals = RIVALS.get(role, ())
            if name not in rivals or name in self.layout.mapped.values():
                continue
            for rival in rivals:
                if rival not in self._used and self._cells(rival) not in ([], self._cells(name)):
                    first, second = self.spelling[name], self.spelling[rival]
                    raise InputError(
                        f"{self._where}: the columns are ambiguous: both {first!r} and {second!r} could "
                        f"be the {role}. Choose with {flag(role, first)} or {flag(role, second)}."
                    )


def quoted(names: Iterable[Any]) -> str:
    shown = [repr(str(name)[:60]) for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN:,} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more if shown else "none"
