"""The user's `--column` and `--group-by`, applied to a file's column names."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files.records import Unusable
from keeptune.inputs.forms.cells import RowFault, as_json_data, as_text, flag, is_blank
from keeptune.inputs.forms.detect import ROLE_NAMES, Layout, find_layout, plain_name
from keeptune.inputs.forms.marks import bare_name

_ROLES = (
    "text, prompt, answer, context, reasoning, system, messages, chosen, rejected, label, pair, query, "
    "choices, gold, continuation or ignore"
)
_FACT_ROLES = "subject, relation, object, template, question, answer, document, aliases or paraphrases"


class ColumnRequest:
    """`strict` is for the training data, which must have every column that is named."""

    obeys_marks = True  # rows that are neither trained on nor measured have no use for them

    def __init__(
        self, columns: Mapping[str, str], group_by: str | None, strict: bool, facts: bool = False
    ) -> None:
        for role, column in columns.items():
            if plain_name(role) not in {*ROLE_NAMES, "ignore"}:
                raise InputError(
                    f"--column {role}={column}: '{role}' is not a role. Write --column ROLE=NAME, where NAME "
                    f"is the column in your file and ROLE is {_FACT_ROLES if facts else _ROLES}."
                )
        given = {plain_name(role): column for role, column in columns.items()}
        self.ignored = frozenset(bare_name(name) for name in given.pop("ignore", "").split(",")) - {""}
        self.group = plain_name(group_by) if group_by else None
        self.strict, self._facts = strict, facts
        self._mapped = {role: plain_name(column) for role, column in given.items()}
        self._flags = {flag(role, column): plain_name(column) for role, column in given.items()}
        if self.group:
            self._flags[f"--group-by {group_by}"] = self.group
        # For a list of columns, each one's plain name by its key in the JSON object that they make.
        self._lists = {
            column: {key.strip(): plain_name(key) for key in column.split(",") if key.strip()}
            for column in given.values()
            if "," in column
        }

    def lists_among(self, names: set[str]) -> dict[str, dict[str, str]]:
        """The lists of columns that these plain names fill. A column with a comma in its name is no list."""
        return {
            column: keys
            for column, keys in self._lists.items()
            if plain_name(column) not in names and keys and names.issuperset(keys.values())
        }

    def shaped(self, values: Mapping[Any, Any], lists: dict[str, dict[str, str]]) -> Mapping[Any, Any]:
        """A row less the columns to ignore, and with a new column for each list."""
        if not (lists or self.ignored):
            return values
        by_name = {plain_name(key): value for key, value in values.items()}
        joined = {
            column: _joined({key: by_name.get(name) for key, name in keys.items()})
            for column, keys in lists.items()
        }
        gone = {name for keys in lists.values() for name in keys.values()} - {
            self.group,
            *self._mapped.values(),
        }
        return {
            key: value
            for key, value in values.items()
            if plain_name(key) not in gone
            and (bare_name(key) not in self.ignored or plain_name(key) == self.group)
        } | joined

    def unmet(self, names: Iterable[str]) -> str | None:
        """A flag that names a column which must be among these plain names, and is not."""
        return next((flag for flag, name in self._flags.items() if self.strict and name not in names), None)

    def layout(self, names: set[str]) -> Layout | None:
        names = {name for name in names if bare_name(name) not in self.ignored}
        if self.strict:
            return find_layout(names, self._mapped, self._facts)
        present = {role: name for role, name in self._mapped.items() if name in names}
        return find_layout(names, present, self._facts) or find_layout(names, {}, self._facts)

    def roles_filled(self, names: Iterable[Any]) -> int:
        present = {plain_name(name) for name in names}
        present |= set(map(plain_name, self.lists_among(present)))
        # The header is found even under a mistyped flag, so that the message can list its columns.
        layout = self.layout(present) or find_layout(present, {})
        return len(layout.columns) if layout else len(present & set(self._mapped.values()))

    def clash(self, names: Iterable[Any]) -> list[str]:
        spellings = [(plain_name(name), str(name)) for name in names]
        counts = Counter(plain for plain, _ in spellings)
        lists = self.lists_among(set(counts))
        layout = self.layout({*counts, *map(plain_name, lists)})
        used = [name for _, name in layout.columns] if layout else []
        used += [name for keys in lists.values() for name in keys.values()]
        repeated = next((name for name in (*used, self.group) if name and counts[name] > 1), None)
        return [spelled for plain, spelled in spellings if plain == repeated]


def _joined(cells: dict[str, Any]) -> str | Unusable:
    """Several cells as one JSON object. An empty one is null, since a table cannot tell the two apart."""
    if all(map(is_blank, cells.values())):
        return ""
    try:
        data = {key: None if is_blank(cell) else as_json_data(cell, repr(key)) for key, cell in cells.items()}
    except RowFault as fault:
        return Unusable(f"cannot be made: {fault}")
    texts = {key: as_text(value, key).strip() for key, value in data.items() if isinstance(value, str)}
    return json.dumps(data | texts, ensure_ascii=False)
