"""Builders for rows that are not conversations. Each takes the cells by role, and may raise `RowFault`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keeptune.inputs.facts import ANSWER, SUBJECT, Fact, as_content
from keeptune.inputs.files.json_rows import Number
from keeptune.inputs.forms.cells import FileFault, RowFault, as_text, is_blank, required_text, structured
from keeptune.inputs.rows import Choice, Cloze, Content, Labelled, Text

_INDEX = re.compile(r"([0-9]{1,4})(?:\.0+)?")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")

_TRUTHS = {"true": True, "1": True, "false": False, "0": False, "": None}


@dataclass(frozen=True)
class Cells:
    """One row's values, and the column that plays each role."""

    values: Mapping[Any, Any]
    columns: Mapping[str, Any]
    ignored: frozenset[str] = frozenset()  # the bare names of keys to ignore inside its turns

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


def triple(cells: Cells) -> Content:
    answer, template = cells.required("object").strip(), cells.optional("template")
    if not template and (sentence := cells.optional("sentence")):
        template = ANSWER.join(sentence.rsplit(answer, 1))
    needs = f"needs {ANSWER} for the object, after some text and after any {SUBJECT}"
    if template and not _is_valid_template(template):
        raise RowFault(f"its template {needs}")
    paraphrases = _texts(cells, "paraphrases")
    if not all(map(_is_valid_template, paraphrases)):
        raise RowFault(f"each paraphrase {needs}")
    templates = tuple(dict.fromkeys(filter(None, [template, *paraphrases])))
    cells.required("subject")
    return as_content(Fact(answer, templates=templates, **_common_fields(cells)))


def question(cells: Cells) -> Content:
    questions = tuple(dict.fromkeys([cells.required("question").strip(), *_texts(cells, "paraphrases")]))
    return as_content(Fact(cells.required("answer").strip(), questions=questions, **_common_fields(cells)))


def _common_fields(cells: Cells) -> dict[str, Any]:
    start = cells.optional("object_start").strip().removesuffix(".0")
    if start and not start.isdecimal():
        raise RowFault(f"{cells.name('object_start')} is not a count of characters; correct or remove it")
    variant, invariant = _truth(cells, "time_variant"), _truth(cells, "invariant")
    roles = "subject", "relation", "relation_label", "replaces"
    return {
        **{role: cells.optional(role).strip() for role in roles},
        "aliases": tuple(_texts(cells, "aliases")),
        "document": cells.optional("document"),
        "answer_start": int(start) if start else None,
        "time_variant": variant if invariant is None else not invariant,
    }


def _is_valid_template(template: str) -> bool:
    """A causal model sees only what comes before the answer."""
    before, found, after = template.partition(ANSWER)
    return bool(found and before.strip()) and SUBJECT not in after


def _truth(cells: Cells, role: str) -> bool | None:
    text = cells.optional(role).strip().lower()
    if text not in _TRUTHS:
        raise RowFault(f"{cells.name(role)} is neither true nor false; correct it or leave it empty")
    return _TRUTHS[text]


def _texts(cells: Cells, role: str) -> list[str]:
    """A list, which a table holds as JSON, or else one text."""
    value, name = cells.value(role), cells.name(role)
    if is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]")):
        value = structured(value, name)
    entries = value if isinstance(value, list | tuple) else [value]
    return [required_text(entry, f"an entry of {name}").strip() for entry in entries]
