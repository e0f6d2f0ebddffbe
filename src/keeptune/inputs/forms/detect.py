"""Which form a set of column names has, and which column plays each role, given the user's `--column`."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.files.records import Unusable
from keeptune.inputs.forms import content, dialogues
from keeptune.inputs.forms.cells import RowFault, as_json_data, as_text, flag, is_blank
from keeptune.inputs.forms.fields import bare_name
from keeptune.inputs.rows import Content

Names = tuple[str, ...]

_ROLES = (
    "text, prompt, answer, context, reasoning, system, messages, chosen, rejected, label, pair, query, "
    "choices, gold, continuation or ignore"
)
_FACT_ROLES = "subject, relation, object, template, question, answer, document, aliases or paraphrases"


@dataclass(frozen=True, eq=False)
class Form:
    """Each role lists the column names that can play it, the likeliest first."""

    build: Callable[[content.Cells], Content]
    required: Mapping[str, Names]
    optional: Mapping[str, Names] = field(default_factory=dict)


_PROMPT = (
    *("prompt", "instruction", "question", "query", "problem", "user", "human"),
    *("input", "inputs", "input_text", "text_input"),
)
_ANSWER = (
    *("completion", "response", "output", "answer", "solution", "assistant"),
    *("target", "targets", "output_text"),
)
_CONTEXT = ("input", "context")
_MESSAGES = ("messages", "conversations", "conversation")
_CHAT = {
    "system": (
        *("system", "system_prompt", "system_message"),
        *("system_instruction", "systeminstruction", "instructions"),
    ),
    "tools": ("tools", "functions", "tool_config", "toolconfig"),
    "options": ("chat_template_kwargs",),
}
_SAID = ("{}", "{}_response", "{}_answer", "{}_output", "{}_completion", "{}_messages", "response_{}")
_PAIRED = {
    role: tuple(said.format(word) for word in (role, *others) for said in _SAID)
    for role, others in (("chosen", ["preferred"]), ("rejected", ["non_preferred", "dispreferred"]))
}
_BESIDE_TURNS = {**_CHAT, **_PAIRED, "completions": ("completions",)}
_BESIDE_A_PROMPT = {
    "context": _CONTEXT,
    "history": ("history",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    **_CHAT,
}
_QUERY = ("query", "question", "prompt")
_GOLD = ("gold", "answer", "label", "answerkey", "answer_key", "correct_answer", "correct")
_LABEL = ("label", "labels")
_TEXT = ("text", "sentence", "sentence1", "premise", "text1", "text_a", "question1")
_PAIR = ("pair", "text_pair", "sentence2", "hypothesis", "text2", "text_b", "question2", "aspect")


def _choice_column(index: int) -> Names:
    letter, stems = "abcdefghij"[index], ("option", "option_", "choice", "choice_")
    return (letter, *(f"{stem}{mark}" for stem in stems for mark in (letter, index + 1)))


_CHOICE_COLUMNS = [(f"choice {index}", _choice_column(index)) for index in range(10)]

_FACT_COLUMNS = "relation_label aliases paraphrases replaces object_start time_variant invariant"
_OF_ANY_FACT = {role: (role,) for role in _FACT_COLUMNS.split()}
_DOCUMENT = ("document", "text", "content", "evidence")
# The second names are those of the files that Train-Attention's authors released.
_TRIPLE = Form(
    content.triple,
    {"subject": ("subject",), "relation": ("relation", "relation_code"), "object": ("object",)},
    {"document": _DOCUMENT, "template": ("template",), "sentence": ("task_descriptive",), **_OF_ANY_FACT},
)
# Outside the `facts` commands these are prompts and answers.
_QUESTION = Form(
    content.question,
    {"question": ("question",), "answer": ("answer",)},
    {"document": (*_DOCUMENT, "context"), "subject": ("subject",), "relation": ("relation",), **_OF_ANY_FACT},
)

# Columns that hold the reference for a model's own answer.
REFERENCES = ("answer", "solution", "target", "reference_answer", "ground_truth", "ideal")
# Turns that stop before the answer, which has a column of its own. Only the cells can tell it from a chat.
CONTINUED = Form(
    dialogues.prompt_and_answer,
    {"prompt": (*_MESSAGES, "contents"), "answer": (*_ANSWER, *REFERENCES)},
    {**_CHAT, **_PAIRED},
)

# Most specific first: Alpaca files often carry a rendered `text` too, and chat files a `prompt`.
FORMS = (
    Form(dialogues.messages, {"messages": _MESSAGES}, _BESIDE_TURNS),
    Form(
        content.choice,
        {"query": _QUERY, "choices": ("choices", "options"), "gold": _GOLD},
        {"context": ("context",)},
    ),
    Form(
        content.choice,
        {"query": _QUERY, **dict(_CHOICE_COLUMNS[:2]), "gold": _GOLD},
        {**dict(_CHOICE_COLUMNS[2:]), "context": ("context",)},
    ),
    Form(
        dialogues.prompt_and_answer, {"prompt": _PROMPT, "answer": _ANSWER}, {**_BESIDE_A_PROMPT, **_PAIRED}
    ),
    Form(dialogues.prompt_and_answer, {"prompt": _PROMPT, **_PAIRED}, _BESIDE_A_PROMPT),
    Form(dialogues.pair, _PAIRED, _CHAT),
    Form(content.cloze, {"context": ("context",), "continuation": ("continuation",)}),
    Form(content.labelled, {"text": _TEXT, "label": _LABEL}, {"pair": _PAIR}),
    # Sets for relation extraction have a triple beside their text, and are text to train on and to measure.
    Form(content.text, {"text": ("text", "content")}),
    _TRIPLE,
    Form(content.text, {"text": ("text", "content", "document")}),
    # Gemini's name for the turns is also a common one for other things.
    Form(dialogues.messages, {"messages": ("contents",)}, _BESIDE_TURNS),
)


def _names(forms: Iterable[Form]) -> frozenset[str]:
    by_role = (names for form in forms for names in (*form.required.values(), *form.optional.values()))
    return frozenset[str]().union(*by_role)


ROLE_NAMES = _names(FORMS)
# A column of one of these names is worth a note when it is not used. One named `subject` is often metadata.
KNOWN_NAMES = _names(form for form in FORMS if form is not _TRIPLE)
# Names with an equal claim to a role. The others, such as `user` and `target`, are often metadata.
SYNONYMS = {
    "prompt": ("prompt", "instruction", "question"),
    "answer": ("completion", "response", "output", "answer", "solution"),
}
_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060]")
_WORD_BREAK = re.compile(r"[\s_-]+")


def plain_name(column: Any) -> str:
    """A column's name without the case and spacing that people vary."""
    return _WORD_BREAK.sub("_", _INVISIBLE.sub("", str(column)).strip().casefold())


@dataclass(frozen=True)
class Layout:
    """A form, with the plain name of the column that plays each of its roles."""

    form: Form
    columns: tuple[tuple[str, str], ...]
    mapped: Mapping[str, str]

    @property
    def required(self) -> Names:
        return tuple(name for role, name in self.columns if role in self.form.required)


def find_layout(names: Iterable[str], mapped: Mapping[str, str], of_facts: bool = False) -> Layout | None:
    """The first form that `names` fill and that has a use for all of `mapped`. All names are plain."""
    present = set(names)
    if "role" in present:
        # A turn of a chat is not a document.
        present -= {"content"} - set(mapped.values())
    for form in (*((_TRIPLE, _QUESTION) if of_facts else ()), *_candidates(mapped)):
        layout = fill(form, present, mapped)
        if layout and len(layout.required) == len(form.required):
            return layout
    return None


def _candidates(mapped: Mapping[str, str]) -> Iterable[Form]:
    if set(mapped) == {"text"}:
        return [form for form in FORMS if form.build is content.text]
    if {"prompt", "answer"} <= set(mapped) and "choices" not in mapped:
        return [form for form in FORMS if form.build is dialogues.prompt_and_answer]
    return FORMS


def fill(form: Form, present: set[str], mapped: Mapping[str, str]) -> Layout | None:
    """Give each role its column, where there is one. None if the form has no role for a mapped column."""
    free, waiting = present - set(mapped.values()), dict(mapped)
    columns = []
    for role, aliases in (*form.required.items(), *form.optional.items()):
        chosen = [alias for alias in aliases if alias in waiting]
        found = [alias for alias in aliases if alias in free]
        # A mapped `input` is the prompt only where there is no instruction for it to follow.
        if chosen and not (role == "prompt" and chosen == ["input"] and "instruction" in found):
            name = waiting.pop(chosen[0])
            if name in present:
                columns.append((role, name))
        elif found:
            free.remove(found[0])
            columns.append((role, found[0]))
    return None if waiting else Layout(form, tuple(columns), mapped)


class ColumnRequest:
    """`--column` and `--group-by`. `strict` is for training data, which must have every column named."""

    obeys_loss_markers = True  # off for rows that are neither trained on nor measured
    advice = ""  # for unknown columns, in a file where --column is not the cure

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
        """The row without the columns to ignore, and with a new column for each list."""
        if not (lists or self.ignored):
            return values
        by_name = {plain_name(key): value for key, value in values.items()}
        joined = {
            column: _joined({key: by_name.get(name) for key, name in keys.items()})
            for column, keys in lists.items()
        }
        listed = {name for keys in lists.values() for name in keys.values()}
        gone = listed - {self.group, *self._mapped.values()}
        return {
            key: value
            for key, value in values.items()
            if plain_name(key) not in gone
            and (bare_name(key) not in self.ignored or plain_name(key) == self.group)
        } | joined

    def unmet(self, names: Iterable[str]) -> str | None:
        """The first flag that names a required column which is not among these plain names."""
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
