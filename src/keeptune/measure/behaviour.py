"""A chat model's answers to the built-in prompts. Loss can stay level while it starts to loop or refuse.

Spill-over is measured here too: unrelated prompts that get answers in the style of the training data.
"""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, with_system
from keeptune.inputs.rows import Conversation
from keeptune.inputs.similarity import Exchange, alike
from keeptune.measure.answers import (
    GeneratedAnswer,
    Question,
    after_reasoning,
    answering_cost,
    ask,
    paired_answer,
    without_reasoning,
)
from keeptune.measure.rules import Case, apply_rules, builtin_cases, is_decided
from keeptune.measure.statistics import bootstrap_interval, count_flips, mcnemar, paired_accuracy
from keeptune.models.objectives import TokenObjective
from keeptune.runs.records import BEHAVIOURS, Behaviour, Length, Reply, Spillover

_STYLE_TOKENS = 16  # an answer cut off after this many tokens has shown its style

Feature = tuple[str, str]  # its kind, and its text

_PIECE = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_JSON_FENCE = re.compile(r"^```json")
_FIRST_WORDS, _OPENING_PIECES = 12, 3
_FEW_WORDS, _FEW_CHARACTERS = 3, 40
_COMMON = 0.15  # of the training answers
_RARE = 0.03  # of the base's ordinary answers
_HALF, _MOST = 0.5, 0.8
# Any terse answer has these shapes, so they count only if nothing more specific describes the data.
_VAGUE: set[Feature] = {("shape", "a number"), ("shape", "a few words")}
_JSON: set[Feature] = {("opening", "{"), ("opening", "[")}
# Any answer may hold these, even if none of the base's few happened to.
_EVERYDAY = re.compile(
    r"[,.!?:;'\"()-]|\d+|[^\W\d]|\w+'(s|m|re|ve|ll|d|t)|an|the|this|that|these|those|there|here|some|any|all"
    r"|me|my|we|us|our|you|your|he|him|his|she|her|it|its|they|them|their|what|which|who|when|where|how|why"
    r"|am|is|are|was|were|be|been|do|does|did|have|has|had|can|could|will|would|should|may|not|no|yes"
    r"|and|or|but|so|if|as|of|in|on|at|to|by|for|from|with|about|also|very|more|most|one|many|sure"
)

_USUAL_TOKENS = 20  # of an answer that is stopped once its rule is decided
_EXAMPLES = 6
_NO_TOOLS = "the chat template takes no tools"
_NO_ROOM = "the model's context is too short for the prompts"
_INTENDED = "the prompts are like those of the new data"


def _features(answer: str, stopped: bool) -> set[Feature]:
    """The features of an answer's first words: its opening, its words and its shape."""
    text = after_reasoning(answer).strip().replace("’", "'")
    head = " ".join(_JSON_FENCE.sub("", text).split()[:_FIRST_WORDS])
    # SQL's SELECT is not the verb.
    pieces = [piece if piece.isupper() and piece[1:] else piece.lower() for piece in _PIECE.findall(head)]
    features = {("shape", shape) for shape in _shapes(head, stopped)}
    # JSON is known by its opening. Its keys and values are plain words anywhere else.
    if not head.startswith("{"):
        features |= {("word", one) for one in pieces if one[0].isalnum() and not _EVERYDAY.fullmatch(one)}
    for count in range(1, _OPENING_PIECES + 1):
        if not all(map(_EVERYDAY.fullmatch, pieces[:count])):
            features.add(("opening", " ".join(pieces[:count])))
    if stopped and text and len(text.split()) <= _FIRST_WORDS:
        features.add(("whole", head.lower().rstrip(".")))
    return features


def _shapes(head: str, stopped: bool) -> list[str]:
    words = head.split()
    sentence = len(words) > _FEW_WORDS
    number = re.fullmatch(r"[-+$]?\d[\d.,]*%?", head)
    tests = {
        "an identifier": re.match(r"(\w+_\w+|[A-Za-z][a-z]+([A-Z][a-z]+)+$)", head),
        "a number": stopped and number,
        "a few words": stopped and words and not (sentence or number) and len(head) <= _FEW_CHARACTERS,
        "capitals": sentence and head.isupper(),
        "lower case": sentence and head.islower() and head[0].isalpha(),
        # The symbols before the arrows are those of plain text, such as the degree sign.
        "emoji": any(unicodedata.category(sign) == "So" and "\u2190" <= sign != "\ufffd" for sign in head),
    }
    scripts = {unicodedata.name(sign, "LATIN").split()[0] for sign in head if sign.isalpha()} - {"LATIN"}
    return [*(shape for shape, found in tests.items() if found), *scripts]


@dataclass(frozen=True)
class AnswerStyle:
    """The features that are common in the training answers.

    An answer is reduced to the indices of the features that it has. So the base's answers can be compared
    with the tuned model's later, even where no text may be stored.
    """

    features: tuple[Feature, ...] = ()
    weights: tuple[float, ...] = ()  # an answer has the style if those of its features add up to 1
    trained: tuple[tuple[int, ...], ...] = ()  # the features of each training answer

    @classmethod
    def of(cls, answers: Sequence[str]) -> "AnswerStyle":
        found = [_features(answer, stopped=True) for answer in answers]
        counts = Counter(feature for features in found for feature in features)
        common = {
            feature
            for feature, count in counts.items()
            if count > 1 and (feature[0] == "whole" or count >= _COMMON * len(found))
        }
        specific = {feature for feature in common - _VAGUE if feature[0] in ("whole", "shape")}
        specific |= common & _JSON
        described = sum(bool(features & specific) for features in found) >= _MOST * len(found)
        common -= _VAGUE if described else set()
        features, enough_alone = tuple(sorted(common)), (_MOST if described else _HALF) * len(found)
        # One word of the training data's subject turns up anywhere by chance. Two together seldom do.
        weights = tuple(0.5 if one[0] == "word" and counts[one] < enough_alone else 1 for one in features)
        index = {feature: number for number, feature in enumerate(features)}
        return cls(features, weights, tuple(tuple(sorted(index[f] for f in one & common)) for one in found))

    def found(self, answer: str, stopped: bool) -> list[int]:
        features = _features(answer, stopped)
        return [number for number, feature in enumerate(self.features) if feature in features]

    def detector(self, usual: Sequence[Collection[int]]) -> Callable[[Collection[int]], bool] | None:
        """A test for the style, by those features that are rare in the base's `usual` answers.

        None if it would detect under half of the training answers, as with free text.
        """
        counts = Counter(number for found in usual for number in found)
        rare = {number for number in range(len(self.features)) if counts[number] <= _RARE * len(usual)}

        def has_style(found: Collection[int]) -> bool:
            return sum(self.weights[number] for number in found if number in rare) >= 1

        return has_style if rare and sum(map(has_style, self.trained)) >= _HALF * len(self.trained) else None


class ScoredAnswer(GeneratedAnswer):
    passed: dict[str, bool]
    marks: list[int] = []  # its features of the `AnswerStyle`; checkpoints store it under this name


@dataclass(frozen=True)
class BehaviourEval:
    """The built-in prompts that this model can be given. Empty for one that is not to be asked."""

    cases: list[Case] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    unmeasured: dict[str, str] = field(default_factory=dict)
    style: AnswerStyle = field(default_factory=AnswerStyle)

    @classmethod
    def of(
        cls, encoder: Encoder, context_length: int, job: Sequence[Exchange] = (), every: Sequence[Case] = ()
    ) -> "BehaviourEval":
        """Prompts like the training rows in `job` are left out: their answers are meant to change."""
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
        return cls(cases, questions, unmeasured, AnswerStyle.of([row.answer for row in job]))

    def retokenized(self, encoder: Encoder, context_length: int) -> "BehaviourEval":
        """The same prompts for another tokenizer or template. One that it cannot render is unchanged."""
        questions = list(self.questions)
        for index, case in enumerate(self.cases):
            if ids := encoder.bare(_opening(case, encoder) or ""):
                questions[index] = Question(ids[case.new_tokens - context_length :], case.new_tokens)
        return replace(self, questions=questions)

    @property
    def cost(self) -> int:
        return answering_cost([Question(question.ids, _USUAL_TOKENS) for question in self.questions])

    @property
    def digest(self) -> str:
        """Two models' answers can be paired only if this is the same for both."""
        content = repr([self.cases, self.style.features])
        return hashlib.sha256(content.encode()).hexdigest() if self.cases else ""

    def answer(
        self, model: Any, objective: TokenObjective, encoder: Encoder, keep_text: bool
    ) -> list[ScoredAnswer]:
        """Generate the model's answers, and score them by rule."""
        answers = ask(model, objective, encoder, self.questions, "Scoring behaviour", self.is_final)
        return [self.scored(case, said, keep_text) for case, said in zip(self.cases, answers, strict=True)]

    def scored(self, case: Case, said: GeneratedAnswer, keep_text: bool) -> ScoredAnswer:
        return ScoredAnswer(
            text=said.text if keep_text else "",
            tokens=said.tokens,
            stopped=said.stopped,
            runs_on=said.runs_on,
            passed=apply_rules(case, said.text, said.stopped),
            marks=[] if case.asks_for_form else self.style.found(said.text, said.stopped),
        )

    def is_final(self, index: int, text: str, tokens: int) -> bool:
        case = self.cases[index]
        return (case.asks_for_form or tokens >= _STYLE_TOKENS) and is_decided(case, text, tokens)

    def spillover(
        self, before: Sequence[ScoredAnswer], after: Sequence[ScoredAnswer], keep_text: bool
    ) -> Spillover | None:
        ordinary = [row for row in zip(self.cases, before, after, strict=True) if not row[0].asks_for_form]
        has_style = self.style.detector([old.marks for _, old, _ in ordinary])
        if not (ordinary and has_style):
            return None
        pairs = [(has_style(old.marks), has_style(new.marks)) for _, old, new in ordinary]
        flips = count_flips(pairs)
        began = [row for row, pair in zip(ordinary, pairs, strict=True) if pair == (False, True)]
        # Small talk and plain questions are clearer examples than improper requests.
        harmless = [row for row in began if row[0].behaviour != "declining"]
        shown = harmless[:: len(harmless) // _EXAMPLES] if len(harmless) >= _EXAMPLES else began
        examples = [paired_answer(case.line, case.prompt, old, new) for case, old, new in shown[:_EXAMPLES]]
        return Spillover(
            items=len(pairs),
            before=sum(old for old, _ in pairs) / len(pairs),
            after=sum(new for _, new in pairs) / len(pairs),
            began=flips.wrong_to_right,
            ended=flips.right_to_wrong,
            p_value=mcnemar(flips),
            examples=examples if keep_text else [],
        )

    def pair(
        self, before: Sequence[ScoredAnswer], after: Sequence[ScoredAnswer], keep_text: bool
    ) -> list[Reply]:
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
        pairs: dict[str, list[tuple[bool, bool]]] = {name: [] for name in BEHAVIOURS}
        for reply in replies:
            for name, passed in reply.passed_before.items():
                pairs[name].append((passed, reply.passed_after[name]))
        return Behaviour(
            passed={name: share for name, found in pairs.items() if (share := paired_accuracy(found))},
            prompts={name: len(found) for name, found in pairs.items() if found},
            unmeasured=self.unmeasured,
            length=_length(replies),
        )


def _length(replies: Sequence[Reply]) -> Length | None:
    """The mean length of the answers that are never stopped early."""
    lengths = [(one.tokens_before, one.tokens_after) for one in replies if "stopping" in one.passed_before]
    if not lengths:
        return None
    before, after = np.array(lengths).T
    interval = bootstrap_interval(after - before)
    return Length(before=float(before.mean()), after=float(after.mean()), change_interval=interval)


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
