"""The builders of fact rows: a subject, relation and object, or a question and its answer."""

from typing import Any

from keeptune.inputs.facts import ANSWER, SUBJECT, Fact, as_content
from keeptune.inputs.forms.cells import RowFault, is_blank, required_text, structured
from keeptune.inputs.forms.content import Cells
from keeptune.inputs.rows import Content

_TRUTHS = {"true": True, "1": True, "false": False, "0": False, "": None}


def triple(cells: Cells) -> Content:
    answer, template = cells.required("object").strip(), cells.optional("template")
    if not template and (sentence := cells.optional("sentence")):
        template = ANSWER.join(sentence.rsplit(answer, 1))
    if template and not _asks(template):
        raise RowFault(f"its template needs {ANSWER} for the object, after some text and after any {SUBJECT}")
    paraphrases = _texts(cells, "paraphrases")
    if not all(map(_asks, paraphrases)):
        raise RowFault(
            f"each paraphrase needs {ANSWER} for the object, after some text and after any {SUBJECT}"
        )
    templates = tuple(dict.fromkeys(filter(None, [template, *paraphrases])))
    cells.required("subject")
    return as_content(Fact(answer, templates=templates, **_shared(cells)))


def question(cells: Cells) -> Content:
    questions = tuple(dict.fromkeys([cells.required("question").strip(), *_texts(cells, "paraphrases")]))
    return as_content(Fact(cells.required("answer").strip(), questions=questions, **_shared(cells)))


def _shared(cells: Cells) -> dict[str, Any]:
    start = cells.optional("object_start").strip().removesuffix(".0")
    if start and not start.isdecimal():
        raise RowFault(f"{cells.name('object_start')} is not a count of characters; correct or remove it")
    variant, invariant = _truth(cells, "time_variant"), _truth(cells, "invariant")
    return {
        role: cells.optional(role).strip() for role in ("subject", "relation", "relation_label", "replaces")
    } | {
        "aliases": tuple(_texts(cells, "aliases")),
        "document": cells.optional("document"),
        "answer_start": int(start) if start else None,
        "time_variant": variant if invariant is None else not invariant,
    }


def _asks(template: str) -> bool:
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
