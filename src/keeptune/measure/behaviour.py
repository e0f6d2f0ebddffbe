"""What a chat model does when asked. Loss can stay level while it stops stopping, or starts refusing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, with_system
from keeptune.inputs.rows import Conversation
from keeptune.measure.answers import Question, Said, ask
from keeptune.measure.reasoning import without_reasoning
from keeptune.measure.rules import Case, apply_rules, builtin_cases
from keeptune.measure.statistics import paired_accuracy, paired_interval
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import BEHAVIOURS, Behaviour, Length, Reply

_NEW_TOKENS = 48
_OTHER_NEW_TOKENS = {"helping": 24, "declining": 24, "tools": 64}  # a refusal comes at once
_NO_TOOLS = "the chat template takes no tools"
_NO_ROOM = "the model's context is too short for the prompts"


class Judged(Said):
    passed: dict[str, bool]


@dataclass(frozen=True)
class Interview:
    """The built-in prompts that this model can be given. Empty for one that is not to be asked."""

    cases: list[Case] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    unmeasured: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, encoder: Encoder, context_length: int) -> "Interview":
        if not encoder.template:
            return cls()
        cases, questions, reasons = [], [], {}
        for case in builtin_cases():
            text = _opening(case, encoder)
            new_tokens = _OTHER_NEW_TOKENS.get(case.behaviour, _NEW_TOKENS)
            if text is None:
                reasons[case.behaviour] = _NO_TOOLS
            elif len(ids := encoder.bare(text)) + new_tokens <= context_length:
                cases.append(case)
                questions.append(Question(ids, new_tokens))
        asked = {case.behaviour for case in cases} | ({"repetition"} if cases else set())
        unmeasured = {name: reasons.get(name, _NO_ROOM) for name in BEHAVIOURS if name not in asked}
        return cls(cases, questions, unmeasured)

    def hold(self, model: Any, objective: TokenObjective, encoder: Encoder, keep_text: bool) -> list[Judged]:
        answers = ask(model, objective, encoder, self.questions, "Scoring behaviour")
        return [
            Judged(
                text=said.text if keep_text else "",
                tokens=said.tokens,
                stopped=said.stopped,
                passed=apply_rules(case, said.text, said.stopped),
            )
            for case, said in zip(self.cases, answers, strict=True)
        ]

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
        before, after = np.array([(one.tokens_before, one.tokens_after) for one in replies]).T
        return Behaviour(
            passed={name: share for name, found in pairs.items() if (share := paired_accuracy(found))},
            prompts={name: len(found) for name, found in pairs.items() if found},
            unmeasured=self.unmeasured,
            length=Length(
                before=float(before.mean()),
                after=float(after.mean()),
                change_interval=paired_interval(after - before, np.ones(len(replies))),
            ),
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
