"""A builder per kind of content. Each takes a row's cells by role, and may raise `RowFault`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keeptune.inputs.files.json_values import Number
from keeptune.inputs.forms.cells import FileFault, RowFault, as_text, is_blank, required_text, structured
from keeptune.inputs.rows import Choice, Cloze, Labelled, Text

_INDEX = re.compile(r"([0-9]{1,4})(?:\.0+)?")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")


@dataclass(frozen=True)
class Cells:
    """One row's values, and the column that plays each role."""

    values: Mapping[Any, Any]
    columns: Mapping[str, Any]
    ignored: frozenset[str] = frozenset()  # the bare names of keys to pass over, inside its turns

    def value(self, role: str) -> Any:
        return self.values[self.columns[role]] if role in self.columns else None

    def name(self, role: str) -> str:
        return f"'{self.columns.get(role, role)}'"

    def required(self, role: str) -> str:
        return required_text(self.value(role), self.name(role))

    def optional(self, role: str) -> str:
        text = as_text(self.value(role), self.name(role))
        return "" if is_blank(text) else text


def text(cells: Cells) -> Text:
    return Text(cells.required("text"))


def cloze(cells: Cells) -> Cloze:
    return Cloze(cells.required("context"), cells.required("continuation"))


def labelled(cells: Cells) -> Labelled:
    return Labelled(cells.required("text"), cells.required("label").strip(), cells.optional("pair") or None)


def choice(cells: Cells) -> Choice:
    options, labels = _options(cells)
    if len(options) < 2:
        raise RowFault("there are fewer than two choices; add some or remove the row")
    choices = [required_text(option, f"choice {number}") for number, option in enumerate(options, 1)]
    query = "\n\n".join(part for part in (cells.optional("context"), cells.required("query")) if part)
    return Choice(query, choices, _gold(cells, options, choices, labels))


def _options(cells: Cells) -> tuple[list[Any], list[str]]:
    """The choices, and their own labels if they have any."""
    if "choices" not in cells.columns:
        roles = [role for role in cells.columns if role.startswith("choice ")]
        options = [cells.value(role) for role in roles]
        while options and is_blank(options[-1]):
            options.pop()
        # Beside option1 and option2, the answer 1 means the first.
        return options, [number for role in roles for number in re.findall(r"\d+", cells.name(role))]
    name = cells.name("choices")
    value = [] if is_blank(cells.value("choices")) else structured(cells.value("choices"), name)
    if isinstance(value, Mapping):
        texts, labels = value.get("text"), value.get("label")
        if not (isinstance(texts, list) and isinstance(labels, list)):
            texts, labels = list(value.values()), list(value)
        return texts, [as_text(label, name) for label in labels]
    if not isinstance(value, list | tuple):
        raise RowFault(f'{name} is not a list; write ["first", "second", ...]')
    return list(value), []


def _gold(cells: Cells, options: list[Any], choices: list[str], labels: list[str]) -> int:
    gold, name = cells.required("gold").strip(), cells.name("gold")
    position, index = None, _INDEX.fullmatch(gold)
    if gold in labels:
        position = labels.index(gold)
    elif index and labels[:1] == ["1"] and int(index[1]) == 0:
        raise FileFault(f"{name} is 0, but the choices are numbered from 1. Number both the same way")
    elif index and int(index[1]) and labels[:1] == ["1"]:
        position = int(index[1]) - 1
    elif index:
        position = int(index[1])
    elif letter := _LETTER.fullmatch(gold):
        position = ord(letter[1].upper()) - ord("A")
    matches = [number for number, option in enumerate(choices) if option.strip() == gold]

    if position is not None and position < len(choices):
        # A number beside choices in quotes is a position; beside numbers it could be either.
        may_be_text = _is_quoted(cells.value("gold")) or not all(map(_is_quoted, options))
        if matches and position not in matches and may_be_text and name.lower() not in ("'gold'", "'label'"):
            raise RowFault(
                f"{name} is both one choice's text and another's position; "
                "give positions in a column named gold"
            )
        return position
    if matches:
        return matches[0]
    if index and position == len(choices):
        raise FileFault(
            f"{name} is {position} and there are {position} choices, so the file seems to count from 1. "
            "Count from 0, or give each right choice's letter or text"
        )
    raise RowFault(
        f"{name} names none of the {len(choices)} choices; "
        "give the right one's index (the first is 0), its letter or its text"
    )


def _is_quoted(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Number)
