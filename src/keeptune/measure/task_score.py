"""The task score: a model's answers to held-out prompts, by exact match, as _parsed JSON, or by F1."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import regex
from pydantic import BaseModel

from keeptune.inputs.encode import Encoder
from keeptune.inputs.similarity import exchange
from keeptune.inputs.template_fields import THINK
from keeptune.measure.answers import (
    GeneratedAnswer,
    Question,
    after_reasoning,
    answering_cost,
    ask,
    is_reasoning,
)
from keeptune.measure.probes import FEWEST_ITEMS, Item, Probe
from keeptune.measure.statistics import bootstrap_interval, count_flips, flips_interval, mcnemar
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import Metric, Miss, Share, TaskScore

_SHOWN_TOKENS = 16  # of an answer that is already wrong, for a person to read
# Free text cannot be stopped early, so it is scored on fewer rows, and on how each answer starts.
_FREE_ROWS, _FREE_TOKENS = 48, 48
_MOST_NEW_TOKENS = 16384  # in all, which matters where every answer comes after long reasoning
_WORST_ROWS = 5

_MOST = 0.8  # of the references, which decide the metric for all
_FEW_WORDS = 4
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# `re` would split a word at each vowel sign, as in Hindi, and drop the sign.
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_CODE = re.compile(r"[=_{}<>|*\\]|\w\(|^[A-Z]{3,} ")
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]?$")
# A code fence, or the tags around a tool call.
_WRAPPED = re.compile(r"```\w*(.*)```|<\w+>(.*)</\w+>", re.DOTALL)


class TaskAnswer(BaseModel):
    """One model's answer to one row. It is scored at once, so that its text need not be kept."""

    score: float
    fields: list[bool]
    text: str
    stopped: bool


@dataclass(frozen=True)
class _Row:
    line: int
    ids: tuple[int, ...]
    prompt: str
    prompt_ids: list[int]
    reference: str  # without its reasoning
    tokens: int  # of the reference
    reasoning_tokens: int
    whole: bool  # it ends its turn: max_length did not cut it

    @classmethod
    def of(cls, item: Item, encoder: Encoder) -> "_Row | None":
        found = exchange(item.parts[0], encoder) if item.has_answer and not item.choices else None
        if found is None:
            return None
        ids, ends = item.parts[0].ids, {*encoder.end, *encoder.end_of_turn}
        start = len(found.prompt_ids)
        words = list(takewhile(lambda token: token not in ends, ids[start:]))
        text = encoder.decode_answer(ids[:start], words)
        reference = after_reasoning(_with_opening(text, ids[:start], encoder)).strip()
        if not reference:
            return None
        tokens = len(words) if reference == text.strip() else len(encoder.bare(reference))
        reasoning, whole = max(0, len(words) - tokens), start + len(words) < len(ids)
        return cls(item.line, tuple(ids), found.prompt, ids[:start], reference, tokens, reasoning, whole)


@dataclass(frozen=True)
class TaskEval:
    """The rows of a probe that have an answer to generate. Empty for documents, choices and classifiers."""

    probe: str = ""
    metric: Metric = "exact"
    rows: list[_Row] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    cut: int = 0

    @classmethod
    def of(cls, probe: Probe | None, encoder: Encoder, context_length: int) -> "TaskEval":
        if probe is None or encoder.labels:
            return cls()
        found = [row for item in probe.items if (row := _Row.of(item, encoder))]
        whole = [row.reference for row in found if row.whole]
        # Where most answers were cut, the whole ones are the shortest, and say little about the rest.
        metric = choose_metric(whole) if 2 * len(whole) >= len(found) else "f1"
        usable = [row for row in found if row.whole or (metric == "f1" and row.tokens >= _FREE_TOKENS)]
        # A few answers among documents, or among rows that were cut, do not stand for the probe.
        if not usable or (len(usable) < FEWEST_ITEMS and 2 * len(usable) < len(probe.items)):
            return cls()
        rows = usable[:_FREE_ROWS] if metric == "f1" else usable
        limits = [min(_limit(row, metric), context_length - len(row.prompt_ids)) for row in rows]
        count = max(FEWEST_ITEMS, sum(spent <= _MOST_NEW_TOKENS for spent in accumulate(limits)))
        questions = [Question(row.prompt_ids, limit) for row, limit in zip(rows, limits, strict=True)]
        return cls(probe.name, metric, rows[:count], questions[:count], len(found) - len(usable))

    def retokenized(self, probe: Probe, other: Probe, encoder: Encoder, context_length: int) -> "TaskEval":
        """A copy with the prompts of `other`, which is `probe` as another `encoder` encodes it."""
        prompts = {}
        for old, new in zip(probe.items, other.items, strict=True):
            if found := exchange(new.parts[0], encoder):
                prompts[old.line, tuple(old.parts[0].ids)] = found.prompt_ids
        questions = []
        for row, question in zip(self.rows, self.questions, strict=True):
            ids = prompts.get((row.line, row.ids), question.ids)
            questions.append(Question(ids[question.new_tokens - context_length :], question.new_tokens))
        return replace(self, questions=questions)

    @property
    def cost(self) -> int:
        """An answer is about as long as its reference, and seldom uses the margin."""
        pairs = zip(self.rows, self.questions, strict=True)
        return answering_cost(
            [
                Question(row.prompt_ids, min(one.new_tokens, row.tokens + row.reasoning_tokens))
                for row, one in pairs
            ]
        )

    def answer(
        self, model: Any, objective: TokenObjective, encoder: Encoder, keep_text: bool
    ) -> list[TaskAnswer]:
        """Generate the model's answers, and score them."""
        answers = ask(model, objective, encoder, self.questions, "Scoring the task", self.is_final)
        for question, said in zip(self.questions, answers, strict=True):
            if not said.stopped:
                said.text = _with_opening(said.text, question.ids, encoder)
        return [
            self.scored(row, said, encoder, keep_text) for row, said in zip(self.rows, answers, strict=True)
        ]

    def is_final(self, index: int, text: str, tokens: int) -> bool:
        row = self.rows[index]
        if self.metric == "f1" or tokens < _SHOWN_TOKENS or is_reasoning(text, bool(row.reasoning_tokens)):
            return False
        return cannot_be_right(after_reasoning(text), row.reference)

    def scored(self, row: _Row, said: GeneratedAnswer, encoder: Encoder, keep_text: bool) -> TaskAnswer:
        answer, fields = after_reasoning(said.text).strip(), []
        if self.metric == "f1":
            score = f1(_start(answer, encoder), _start(row.reference, encoder))
        else:
            finished = answer if said.stopped else ""
            score = float(is_right(finished, row.reference))
            fields = right_fields(finished, row.reference)
        text = (answer or said.text) if keep_text else ""
        return TaskAnswer(score=score, fields=fields, text=text, stopped=said.stopped)

    def summarise(
        self, before: Sequence[TaskAnswer], after: Sequence[TaskAnswer], text: bool
    ) -> TaskScore | None:
        if not self.rows:
            return None
        old, new = (np.array([attempt.score for attempt in attempts]) for attempts in (before, after))
        pairs = zip(map(bool, old), map(bool, new), strict=True)
        flips = count_flips(pairs) if self.metric == "exact" else None
        wrong = [index for index in range(len(new)) if new[index] < 1]
        if self.metric == "f1":
            wrong = sorted(wrong, key=new.__getitem__)[:_WORST_ROWS]
        misses = [_miss(self.rows[index], after[index], text) for index in wrong]
        fields = defaultdict(list)
        for row, first, second in zip(self.rows, before, after, strict=True) if flips else ():
            for name, *pair in zip(_fields_of(row.reference), first.fields, second.fields, strict=True):
                fields[name].append(pair)
        return TaskScore(
            metric=self.metric,
            items=len(self.rows),
            before=float(old.mean()),
            after=float(new.mean()),
            probe=self.probe,
            change_interval=flips_interval(flips, len(new)) if flips else bootstrap_interval(new - old),
            flips=flips,
            p_value=mcnemar(flips) if flips else None,
            thin=len(self.rows) < FEWEST_ITEMS,
            cut=self.cut,
            all_fields=_share([pair for pairs in fields.values() for pair in pairs]) if fields else None,
            fields={name: _share(pairs) for name, pairs in fields.items()} if text else {},
            wrong=sorted(misses, key=lambda miss: miss.line),
        )


def _with_opening(answer: str, prompt: list[int], encoder: Encoder) -> str:
    """Where the template opens the think block, reasoning that was cut off would pass for an answer."""
    opened = encoder.decode(prompt).rstrip().endswith(THINK.opening)
    return THINK.opening + answer if opened else answer


def _limit(row: _Row, metric: Metric) -> int:
    """The margin lets a right answer be spelt with more tokens, as indented JSON in a code fence is."""
    answer = 2 * row.tokens + _SHOWN_TOKENS
    return 2 * row.reasoning_tokens + (min(answer, _FREE_TOKENS) if metric == "f1" else answer)


def _start(text: str, encoder: Encoder) -> str:
    return encoder.decode(encoder.bare(text)[:_FREE_TOKENS])


def _share(pairs: list[list[bool]]) -> Share:
    before, after = np.mean(pairs, axis=0)
    return Share(items=len(pairs), before=float(before), after=float(after))


def _miss(row: _Row, attempt: TaskAnswer, text: bool) -> Miss:
    if not text:
        return Miss(line=row.line)
    return Miss(
        line=row.line, prompt=row.prompt, expected=row.reference, got=attempt.text, stopped=attempt.stopped
    )


def choose_metric(references: Sequence[str]) -> Metric:
    """Exact match where a prompt has one right answer, and F1 where it could be worded in many ways."""
    closed = 2 * len(set(map(_folded, references))) <= len(references)
    return "exact" if closed or sum(map(_has_one_wording, references)) >= _MOST * len(references) else "f1"


def _has_one_wording(reference: str) -> bool:
    text = reference.strip()
    words = len(text.split()) + len(re.findall(f"[{_UNSPACED}]", text)) // 2
    if words <= _FEW_WORDS or _parsed(text) is not None:
        return True
    return "\n" not in text and bool(_CODE.search(text)) and not _SENTENCE_END.search(text)


def _parsed(text: str) -> dict[str, Any] | list[Any] | None:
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
    wanted = _parsed(reference)
    return _folded(answer) == _folded(reference) if wanted is None else _parsed(answer) == wanted


def _fields_of(reference: str) -> list[str]:
    wanted = _parsed(reference)
    return list(wanted) if isinstance(wanted, dict) else []


def right_fields(answer: str, reference: str) -> list[bool]:
    """Whether each of the reference's fields is right. An answer that is not all JSON has none right."""
    wanted, given = _parsed(reference), _parsed(answer)
    if not isinstance(wanted, dict):
        return []
    return [isinstance(given, dict) and key in given and given[key] == value for key, value in wanted.items()]


def cannot_be_right(start: str, reference: str) -> bool:
    """Whether no answer that starts like this can be right, or have a field right."""
    text = start.rstrip("\ufffd").strip()  # a character may be only half written
    if _parsed(reference) is None:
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
