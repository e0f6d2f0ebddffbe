"""The user's `--column` and `--group-by`, applied to a file's column names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.forms.detect import ROLE_NAMES, Layout, find_layout, plain_name

_ROLES = "text, prompt, answer, context, system, messages, label, pair, query, choices, gold or continuation"
_FACT_ROLES = "subject, relation, object, template, question, answer, document, aliases or paraphrases"


class ColumnRequest:
    def __init__(
        self, columns: Mapping[str, str], group_by: str | None, strict: bool, facts: bool = False
    ) -> None:
        for role, column in columns.items():
            if plain_name(role) not in ROLE_NAMES:
                raise InputError(
                    f"--column {role}={column}: '{role}' is not a role. Write --column ROLE=NAME, where NAME "
                    f"is the column in your file and ROLE is {_FACT_ROLES if facts else _ROLES}."
                )
        self.group = plain_name(group_by) if group_by else None
        self._mapped = {plain_name(role): plain_name(column) for role, column in columns.items()}
        self._strict, self._facts = strict, facts
        self._flags = {f"--column {role}={column}": plain_name(column) for role, column in columns.items()}
        if self.group:
            self._flags[f"--group-by {group_by}"] = self.group

    def unmet(self, names: Iterable[str]) -> str | None:
        """A flag that names a column which must be among these plain names, and is not."""
        return next((flag for flag, name in self._flags.items() if self._strict and name not in names), None)

    def layout(self, names: set[str]) -> Layout | None:
        if self._strict:
            return find_layout(names, self._mapped, self._facts)
        present = {role: name for role, name in self._mapped.items() if name in names}
        return find_layout(names, present, self._facts) or find_layout(names, {}, self._facts)

    def roles_filled(self, names: Iterable[Any]) -> int:
        present = {plain_name(name) for name in names}
        # The header is found even under a mistyped flag, so that the message can list its columns.
        layout = self.layout(present) or find_layout(present, {})
        return len(layout.columns) if layout else len(present & set(self._mapped.values()))

    def clash(self, names: Iterable[Any]) -> list[str]:
        spellings = [(plain_name(name), str(name)) for name in names]
        counts = Counter(plain for plain, _ in spellings)
        layout = self.layout(set(counts))
        used = [name for _, name in layout.columns] if layout else []
        repeated = next((name for name in (*used, self.group) if name and counts[name] > 1), None)
        return [spelled for plain, spelled in spellings if plain == repeated]
