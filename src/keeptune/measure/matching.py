"""Comparing a generated answer with its reference: exactly, as parsed JSON, or by shared words."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from keeptune.runs.records import Metric

_MOST = 0.8  # of the references, which decide the metric for all
_FEW_WORDS = 4
# Chinese, Japanese and Thai are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_CODE = re.compile(r"[=_{}<>|*\\]|\w\(|^[A-Z]{3,} ")
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]?$")
# A code fence, or the tags around a tool call.
_WRAPPED = re.compile(r"```\w*(.*)```|<\w+>(.*)</\w+>", re.DOTALL)


def choose_metric(references: Sequence[str]) -> Metric:
    """Exact match where a prompt has one right answer, and F1 where it could be worded in many ways."""
    closed = 2 * len(set(map(_folded, references))) <= len(references)
    return "exact" if closed or sum(map(_has_one_wording, references)) >= _MOST * len(references) else "f1"


def _has_one_wording(reference: str) -> bool:
    text = reference.strip()
    words = len(text.split()) + len(re.findall(f"[{_UNSPACED}]", text)) // 2
    if words <= _FEW_WORDS or parsed(text) is not None:
        return True
    return "\n" not in text and bool(_CODE.search(text)) and not _SENTENCE_END.search(text)


def parsed(text: str) -> dict[str, Any] | list[Any] | None:
    """The JSON object or array that is the whole of a text, in a form that compares by meaning."""
    text = text.strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1] or wrapped[2] or ""
    try:
        value = _comparable(json.loads(text, parse_float=Decimal, parse_constant=str))
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _comparable(value: Any) -> Any:
    match value:
        case dict():
            return {key: _comparable(inner) for key, inner in value.items()}
        case list():
            return [_comparable(inner) for inner in value]
        case bool():
            return (value,)  # or true would equal 1
        case str():
            return _folded(value)
    return value


def _folded(text: str) -> str:
    return text.strip().casefold()


def is_right(answer: str, reference: str) -> bool:
    wanted = parsed(reference)
    return _folded(answer) == _folded(reference) if wanted is None else parsed(answer) == wanted


def fields_of(reference: str) -> list[str]:
    wanted = parsed(reference)
    return list(wanted) if isinstance(wanted, dict) else []


def right_fields(answer: str, reference: str) -> list[bool]:
    """For each of the reference's fields. An answer that is not JSON as a whole has none right."""
    wanted, given = parsed(reference), parsed(answer)
    if not isinstance(wanted, dict):
        return []
    return [isinstance(given, dict) and key in given and given[key] == value for key, value in wanted.items()]


def is_hopeless(start: str, reference: str) -> bool:
    """Whether no answer that starts like this can be right, or have a field right."""
    text = start.rstrip("\ufffd").strip()  # a character may be only half written
    if parsed(reference) is None:
        return not _folded(reference).startswith(_folded(text))
    if text and text[0] not in "{[`<":
        return True
    if not (opening := re.search(r"[{\[]", text)):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text, opening.start())
    except (ValueError, RecursionError):
        return False
    return text[end:].lstrip()[:1] not in ("", "`", "<")


def f1(answer: str, reference: str) -> float:
    given, wanted = (Counter(_WORD.findall(text.casefold())) for text in (answer, reference))
    if not wanted:
        return float(_folded(answer) == _folded(reference))
    return 2 * (given & wanted).total() / (given.total() + wanted.total())
