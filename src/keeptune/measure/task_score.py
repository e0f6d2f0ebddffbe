"""The task score: the model answers the prompts of a probe to learn, and its answers are marked."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
from pydantic import BaseModel

from keeptune.inputs.encode import Encoder
from keeptune.inputs.likeness import exchange
from keeptune.measure import matching
from keeptune.measure.answers import Question, Said, ask
from keeptune.measure.probes import FEWEST_ITEMS, Item, Probe
from keeptune.measure.reasoning import after_reasoning, is_reasoning
from keeptune.measure.statistics import count_flips, mcnemar, paired_interval
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import Metric, Miss, Share, TaskScore

_SHOWN_TOKENS = 16  # of an answer that is already wrong, for a person to read
# Free text cannot be stopped early, so it is scored on fewer rows, and on how each answer starts.
_FREE_ROWS, _FREE_TOKENS = 48, 48
_MOST_NEW_TOKENS = 16384  # in all, which matters where every answer comes after long reasoning
_WORST_ROWS = 5


class Attempt(BaseModel):
    """One model's answer to one row. It is marked at once, so that its text need not be kept."""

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
    reference: str  # less its reasoning
    tokens: int  # of that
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
        text = encoder.decode(ids[:start] + words)[len(encoder.decode(ids[:start])) :]
        reference = after_reasoning(text).strip()
        if not reference:
            return None
        tokens = len(words) if reference == text.strip() else len(encoder.bare(reference))
        whole = start + len(words) < len(ids)
        return cls(
            item.line,
            tuple(ids),
            found.prompt,
            ids[:start],
            reference,
            tokens,
            max(0, len(words) - tokens),
            whole,
        )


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
        metric = matching.choose_metric(whole) if 2 * len(whole) >= len(found) else "f1"
        usable = [row for row in found if row.whole or (metric == "f1" and row.tokens >= _FREE_TOKENS)]
        # A few answers among documents, or among rows that were cut, do not stand for the probe.
        if not usable or (len(usable) < FEWEST_ITEMS and 2 * len(usable) < len(probe.items)):
            return cls()
        rows = usable[:_FREE_ROWS] if metric == "f1" else usable
        limits = [min(_limit(row, metric), context_length - len(row.prompt_ids)) for row in rows]
        count = max(FEWEST_ITEMS, sum(spent <= _MOST_NEW_TOKENS for spent in accumulate(limits)))
        questions = [Question(row.prompt_ids, limit) for row, limit in zip(rows, limits, strict=True)]
        return cls(probe.name, metric, rows[:count], questions[:count], len(found) - len(usable))

    def asked_as(self, probe: Probe, other: Probe, encoder: Encoder, context_length: int) -> "TaskEval":
        """With the prompts of `other`, which is `probe` as another `encoder` makes it."""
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
        return sum(
            Question(row.prompt_ids, min(question.new_tokens, row.tokens + row.reasoning_tokens)).cost
            for row, question in zip(self.rows, self.questions, strict=True)
        )

    def sit(self, model: Any, objective: TokenObjective, encoder: Encoder, keep_text: bool) -> list[Attempt]:
        answers = ask(model, objective, encoder, self.questions, "Scoring the task", self._settled)
        return [
            self._marked(row, said, encoder, keep_text) for row, said in zip(self.rows, answers, strict=True)
        ]

    def _settled(self, index: int, text: str, tokens: int) -> bool:
        row = self.rows[index]
        if self.metric == "f1" or tokens < _SHOWN_TOKENS or is_reasoning(text, bool(row.reasoning_tokens)):
            return False
        return matching.is_hopeless(after_reasoning(text), row.reference)

    def _marked(self, row: _Row, said: Said, encoder: Encoder, keep_text: bool) -> Attempt:
        answer, fields = after_reasoning(said.text).strip(), []
        if self.metric == "f1":
            score = matching.f1(_start(answer, encoder), _start(row.reference, encoder))
        else:
            finished = answer if said.stopped else ""
            score = float(matching.is_right(finished, row.reference))
            fields = matching.right_fields(finished, row.reference)
        text = (answer or said.text) if keep_text else ""
        return Attempt(score=score, fields=fields, text=text, stopped=said.stopped)

    def summarise(self, before: Sequence[Attempt], after: Sequence[Attempt], text: bool) -> TaskScore | None:
        if not self.rows:
            return None
        old, new = (np.array([attempt.score for attempt in attempts]) for attempts in (before, after))
        flips = (
            count_flips(zip(map(bool, old), map(bool, new), strict=True)) if self.metric == "exact" else None
        )
        wrong = [index for index in range(len(new)) if new[index] < 1]
        if self.metric == "f1":
            wrong = sorted(wrong, key=new.__getitem__)[:_WORST_ROWS]
        fields = defaultdict(list)
        for row, first, second in zip(self.rows, before, after, strict=True) if flips else ():
            for name, *pair in zip(
                matching.fields_of(row.reference), first.fields, second.fields, strict=True
            ):
                fields[name].append(pair)
        return TaskScore(
            metric=self.metric,
            items=len(self.rows),
            before=float(old.mean()),
            after=float(new.mean()),
            probe=self.probe,
            change_interval=paired_interval(new - old, np.ones(len(new))),
            flips=flips,
            p_value=mcnemar(flips) if flips else None,
            thin=len(self.rows) < FEWEST_ITEMS,
            cut=self.cut,
            all_fields=_share([pair for pairs in fields.values() for pair in pairs]) if fields else None,
            fields={name: _share(pairs) for name, pairs in fields.items()} if text else {},
            wrong=sorted(
                (_miss(self.rows[index], after[index], text) for index in wrong), key=lambda miss: miss.line
            ),
        )


def _limit(row: _Row, metric: Metric) -> int:
    """The margin lets a right answer be spelt with more tokens, as indented JSON in a code fence is."""
    answer = 2 * row.tokens + _SHOWN_TOKENS
    return 2 * row.reasoning_tokens + (min(answer, _FREE_TOKENS) if metric == "f1" else answer)


def _start(text: str, encoder: Encoder) -> str:
    return encoder.decode(encoder.bare(text)[:_FREE_TOKENS])


def _share(pairs: list[list[bool]]) -> Share:
    before, after = np.mean(pairs, axis=0)
    return Share(items=len(pairs), before=float(before), after=float(after))


def _miss(row: _Row, attempt: Attempt, text: bool) -> Miss:
    if not text:
        return Miss(line=row.line)
    return Miss(
        line=row.line, prompt=row.prompt, expected=row.reference, got=attempt.text, stopped=attempt.stopped
    )
