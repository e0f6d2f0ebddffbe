"""What a file's first records say about it: its layout, or why it has none."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files.records import Record
from keeptune.inputs.forms.cells import is_blank
from keeptune.inputs.forms.detect import KNOWN_NAMES, RIVALS, Layout, plain_name
from keeptune.inputs.forms.request import ColumnRequest

_PROSE_WORDS = 12
_NAMES_SHOWN = 20
_REASONING = "reasoning", "reasoning_content", "thinking", "rationale"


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
            prose = [cell for cell in cells if isinstance(cell, str) and cell.count(" ") >= _PROSE_WORDS]
            if cells and (name in KNOWN_NAMES or name in _REASONING or 2 * len(prose) > len(cells)):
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
        if flag := self._request.unmet(self.spelling):
            raise InputError(f"{self._where}: {flag} names a column that is not there. {found}")
        layouts = [layout for row in self._rows if (layout := self._request.layout(set(row)))]
        if not layouts:
            raise InputError(f"{self._where}: cannot tell which columns to use. {found} {self._cure()}")
        winner = Counter((layout.form, layout.required) for layout in layouts).most_common(1)[0][0]
        winners = (layout for layout in layouts if (layout.form, layout.required) == winner)
        return max(winners, key=lambda layout: len(layout.columns))

    def _cure(self) -> str:
        """An example with the columns that hold the most text, which are the likeliest."""
        lengths = Counter({name: sum(len(str(cell)) for cell in self._cells(name)) for name in self.spelling})
        longest = [name for name, _ in lengths.most_common(2)]
        pair = [spelled for name, spelled in self.spelling.items() if name in longest]
        prompt, answer = pair if len(pair) == 2 else ("NAME", "NAME")
        text = self.spelling[longest[0]] if longest else "NAME"
        return (
            f"Name them, as in {_flag('prompt', prompt)} {_flag('answer', answer)} for prompts and answers, "
            f"or {_flag('text', text)} for plain text. A table needs a header row."
        )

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
                        f"be the {role}. Choose with {_flag(role, first)} or {_flag(role, second)}."
                    )


def quoted(names: Iterable[Any]) -> str:
    shown = [repr(str(name)[:60]) for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN:,} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more if shown else "none"


def _flag(role: str, name: str) -> str:
    return f"--column {role}={name[:60]}" if name.isidentifier() else f"--column {f'{role}={name[:60]}'!r}"
