"""Which form a set of column names is, and which column plays each role in it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from keeptune.inputs.forms import content, dialogues, facts
from keeptune.inputs.rows import Content

Names = tuple[str, ...]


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

_OF_ANY_FACT = {
    role: (role,)
    for role in (
        "relation_label",
        "aliases",
        "paraphrases",
        "replaces",
        "object_start",
        "time_variant",
        "invariant",
    )
}
_DOCUMENT = ("document", "text", "content", "evidence")
# The second names are those of the files that Train-Attention's authors released.
_TRIPLE = Form(
    facts.triple,
    {"subject": ("subject",), "relation": ("relation", "relation_code"), "object": ("object",)},
    {"document": _DOCUMENT, "template": ("template",), "sentence": ("task_descriptive",), **_OF_ANY_FACT},
)
# Outside the `facts` commands these are prompts and answers.
_QUESTION = Form(
    facts.question,
    {"question": ("question",), "answer": ("answer",)},
    {"document": (*_DOCUMENT, "context"), "subject": ("subject",), "relation": ("relation",), **_OF_ANY_FACT},
)

# What a model's own answer is marked against.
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
    return frozenset(
        name
        for form in forms
        for names in (*form.required.values(), *form.optional.values())
        for name in names
    )


ROLE_NAMES = _names(FORMS)
# A column of one of these names is worth a note when it is not used. One named `subject` is often metadata.
KNOWN_NAMES = _names(form for form in FORMS if form is not _TRIPLE)
# Names with an equal claim to a role. The others, such as `user` and `target`, are often metadata.
RIVALS = {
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
