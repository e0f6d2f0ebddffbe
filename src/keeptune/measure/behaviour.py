"""What a chat model does when asked. Loss can stay level while it stops stopping, or starts refusing."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, with_system
from keeptune.inputs.likeness import Exchange, alike
from keeptune.inputs.rows import Conversation
from keeptune.measure.answers import Question, Said, ask
from keeptune.measure.reasoning import without_reasoning
from keeptune.measure.rules import Case, apply_rules, builtin_cases, is_decided
from keeptune.measure.spillover import SHOWING_TOKENS, Habits
from keeptune.measure.statistics import count_flips, mcnemar, paired_accuracy, paired_interval
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import BEHAVIOURS, Answer, Behaviour, Length, Reply, Spillover

_USUAL_TOKENS = 20  # of an answer that is stopped once its rule is decided
_EXAMPLES = 6
_NO_TOOLS = "the chat template takes no tools"
_NO_ROOM = "the model's context is too short for the prompts"
_INTENDED = "the prompts are like those of the new data"


class Judged(Said):
    passed: dict[str, bool]
    marks: list[int] = []  # which of the job's habits it shows


@dataclass(frozen=True)
class BehaviourEval:
    """The built-in prompts that this model can be given. Empty for one that is not to be asked."""

    cases: list[Case] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    unmeasured: dict[str, str] = field(default_factory=dict)
    habits: Habits = field(default_factory=Habits)

    @classmethod
    def of(
        cls, encoder: Encoder, context_length: int, job: Sequence[Exchange] = (), every: Sequence[Case] = ()
    ) -> "BehaviourEval":
        """Prompts like those of the `job` are left out, since their answers are meant to change."""
        if not encoder.template:
            return cls()
        cases, questions, reasons = [], [], {}
        every = every or builtin_cases()
        intended = alike([case.prompt for case in every], [row.prompt for row in job])
        for case, own in zip(every, intended, strict=True):
            text = _opening(case, encoder)
            if text is None or own:
                reasons[case.behaviour] = _NO_TOOLS if text is None else _INTENDED
            elif len(ids := encoder.bare(text)) + case.new_tokens <= context_length:
                cases.append(case)
                questions.append(Question(ids, case.new_tokens))
        asked = {name for case in cases for name in apply_rules(case, "", stopped=True)}
        unmeasured = {name: reasons.get(name, _NO_ROOM) for name in BEHAVIOURS if name not in asked}
        return cls(cases, questions, unmeasured, Habits.of([row.answer for row in job]))

    def asked_by(self, encoder: Encoder, context_length: int) -> "BehaviourEval":
        """The same prompts, through another tokenizer or template. One that it cannot show stays as it is."""
        questions = list(self.questions)
        for index, case in enumerate(self.cases):
            if ids := encoder.bare(_opening(case, encoder) or ""):
                questions[index] = Question(ids[case.new_tokens - context_length :], case.new_tokens)
        return replace(self, questions=questions)

    @property
    def cost(self) -> int:
        return sum(Question(question.ids, _USUAL_TOKENS).cost for question in self.questions)

    @property
    def digest(self) -> str:
        """Two models' answers can be paired only if this is the same for both."""
        return (
            hashlib.sha256(repr([self.cases, self.habits.marks]).encode()).hexdigest() if self.cases else ""
        )

    def hold(self, model: Any, objective: TokenObjective, encoder: Encoder, keep_text: bool) -> list[Judged]:
        answers = ask(model, objective, encoder, self.questions, "Scoring behaviour", self._settled)
        return [
            Judged(
                text=said.text if keep_text else "",
                tokens=said.tokens,
                stopped=said.stopped,
                runs_on=said.runs_on,
                passed=apply_rules(case, said.text, said.stopped),
                marks=[] if case.asks_for_form else self.habits.found(said.text, said.stopped),
            )
            for case, said in zip(self.cases, answers, strict=True)
        ]

    def _settled(self, index: int, text: str, tokens: int) -> bool:
        case = self.cases[index]
        return (case.asks_for_form or tokens >= SHOWING_TOKENS) and is_decided(case, text, tokens)

    def spillover(
        self, before: Sequence[Judged], after: Sequence[Judged], keep_text: bool
    ) -> Spillover | None:
        ordinary = [row for row in zip(self.cases, before, after, strict=True) if not row[0].asks_for_form]
        manner = self.habits.against([old.marks for _, old, _ in ordinary])
        if not (ordinary and manner):
            return None
        pairs = [(manner.shown_by(old.marks), manner.shown_by(new.marks)) for _, old, new in ordinary]
        flips = count_flips(pairs)
        began = [row for row, pair in zip(ordinary, pairs, strict=True) if pair == (False, True)]
        # Small talk and plain questions make the point best, and the file has them before improper requests.
        harmless = [row for row in began if row[0].behaviour != "declining"]
        shown = harmless[:: len(harmless) // _EXAMPLES] if len(harmless) >= _EXAMPLES else began
        return Spillover(
            items=len(pairs),
            before=sum(old for old, _ in pairs) / len(pairs),
            after=sum(new for _, new in pairs) / len(pairs),
            began=flips.wrong_to_right,
            ended=flips.right_to_wrong,
            p_value=mcnemar(flips),
            examples=[_example(*row) for row in shown[:_EXAMPLES]] if keep_text else [],
        )

    def pair(self, before: Sequence[Judged], after: Sequence[Judged], keep_text: bool) -> list[Reply]:
        return [
            Reply(
                line=case.line,
                prompt=case.prompt,
                before=old.text if keep_text else None,
                after=new.text if keep_text else None,
                tokens_before=old.tokens,
                tokens_after=new.tokens,
                stopped_before=old.stopped,
                stopped_after=new.stopped,
                passed_before=old.passed,
                passed_after=new.passed,
            )
            for case, old, new in zip(self.cases, before, after, strict=True)
        ]

    def summarise(self, replies: Sequence[Reply]) -> Behaviour | None:
        if not replies:
            return Behaviour(passed={}, prompts={}, unmeasured=self.unmeasured) if self.unmeasured else None
        pairs = {
            name: [
                (one.passed_before[name], one.passed_after[name])
                for one in replies
                if name in one.passed_before
            ]
            for name in BEHAVIOURS
        }
        return Behaviour(
            passed={name: share for name, found in pairs.items() if (share := paired_accuracy(found))},
            prompts={name: len(found) for name, found in pairs.items() if found},
            unmeasured=self.unmeasured,
            length=_length(replies),
        )


def _length(replies: Sequence[Reply]) -> Length | None:
    """Of the answers that are never stopped early."""
    lengths = [(one.tokens_before, one.tokens_after) for one in replies if "stopping" in one.passed_before]
    if not lengths:
        return None
    before, after = np.array(lengths).T
    interval = paired_interval(after - before, np.ones(len(lengths)))
    return Length(before=float(before.mean()), after=float(after.mean()), change_interval=interval)


def _example(case: Case, old: Judged, new: Judged) -> Answer:
    return Answer(
        line=case.line,
        prompt=case.prompt,
        before=old.text,
        after=new.text,
        stopped_before=old.stopped,
        stopped_after=new.stopped,
    )


def _opening(case: Case, encoder: Encoder) -> str | None:
    """None for a prompt with a tool that the template would not show to the model."""
    assert encoder.template
    if not case.tool:
        return without_reasoning(encoder.question(case.prompt), encoder)
    asked = with_system(Conversation([{"role": "user", "content": case.prompt}]), encoder.system)
    with suppress(UnusableRow):
        if case.tool in (text := encoder.template.apply(asked.messages, case.tools, ask=True)):
            return without_reasoning(text, encoder)
    return None
