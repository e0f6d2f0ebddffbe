"""Spill-over: unrelated prompts that a tuned model answers in the manner of its new job."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from keeptune.measure.reasoning import after_reasoning

SHOWING_TOKENS = 16  # an answer that is cut off after this many has shown its manner

Mark = tuple[str, str]  # its kind, and its text

_PIECE = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_JSON_FENCE = re.compile(r"^```json")
_FIRST_WORDS, _OPENING_PIECES = 12, 3
_FEW_WORDS, _FEW_CHARACTERS = 3, 40
_COMMON = 0.15  # of the job's answers
_RARE = 0.03  # of the base's ordinary answers
_HALF, _MOST = 0.5, 0.8
# A terse answer is no label, so these shapes count only for a job that nothing sharper describes.
_VAGUE: set[Mark] = {("shape", "a number"), ("shape", "a few words")}
# Any answer may hold these, even if none of the base's few happened to.
_EVERYDAY = re.compile(
    r"[,.!?:;'\"()-]|\d+|[^\W\d]|\w+'(s|m|re|ve|ll|d|t)|an|the|this|that|these|those|there|here|some|any|all"
    r"|me|my|we|us|our|you|your|he|him|his|she|her|it|its|they|them|their|what|which|who|when|where|how|why"
    r"|am|is|are|was|were|be|been|do|does|did|have|has|had|can|could|will|would|should|may|not|no|yes"
    r"|and|or|but|so|if|as|of|in|on|at|to|by|for|from|with|about|also|very|more|most|one|many|sure"
)


def marks_of(answer: str, stopped: bool) -> set[Mark]:
    """What an answer shows in its first words: how it opens, which words it uses, and its shape."""
    text = after_reasoning(answer).strip().replace("’", "'")
    head = " ".join(_JSON_FENCE.sub("", text).split()[:_FIRST_WORDS])
    # SQL's SELECT is not the verb.
    pieces = [piece if piece.isupper() and piece[1:] else piece.lower() for piece in _PIECE.findall(head)]
    marks = {("shape", shape) for shape in _shapes(head, stopped)}
    # JSON is known by its opening. Its keys and values are plain words anywhere else.
    if not head.startswith("{"):
        marks |= {("word", one) for one in pieces if one[0].isalnum() and not _EVERYDAY.fullmatch(one)}
    for count in range(1, _OPENING_PIECES + 1):
        if not all(map(_EVERYDAY.fullmatch, pieces[:count])):
            marks.add(("opening", " ".join(pieces[:count])))
    if stopped and text and len(text.split()) <= _FIRST_WORDS:
        marks.add(("whole", head.lower().rstrip(".")))
    return marks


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
        "emoji": any(unicodedata.category(sign) == "So" and sign != "\ufffd" for sign in head),
    }
    scripts = {unicodedata.name(sign, "LATIN").split()[0] for sign in head if sign.isalpha()} - {"LATIN"}
    return [*(shape for shape, found in tests.items() if found), *scripts]


@dataclass(frozen=True)
class Habits:
    """The marks that are common in a job's answers.

    An answer is reduced to the numbers of those that it bears. So the base's answers can be compared
    with the tuned model's later, even where no text may be stored.
    """

    marks: tuple[Mark, ...] = ()
    weights: tuple[float, ...] = ()  # those of an answer's marks must add up to 1
    own: tuple[tuple[int, ...], ...] = ()  # what each of the job's answers bears

    @classmethod
    def of(cls, job_answers: Sequence[str]) -> "Habits":
        borne = [marks_of(answer, stopped=True) for answer in job_answers]
        counts = Counter(mark for marks in borne for mark in marks)
        common = {
            mark
            for mark, count in counts.items()
            if count > 1 and (mark[0] == "whole" or count >= _COMMON * len(borne))
        }
        sharp = {mark for mark in common - _VAGUE if mark[0] in ("whole", "shape")}
        described = sum(bool(marks & sharp) for marks in borne) >= _MOST * len(borne)
        common -= _VAGUE if described else set()
        marks, alone = tuple(sorted(common)), (_MOST if described else _HALF) * len(borne)
        # One word of a job's subject turns up anywhere by chance. Two together seldom do.
        weights = tuple(0.5 if mark[0] == "word" and counts[mark] < alone else 1 for mark in marks)
        numbers = {mark: number for number, mark in enumerate(marks)}
        return cls(
            marks, weights, tuple(tuple(sorted(map(numbers.__getitem__, one & common))) for one in borne)
        )

    def found(self, answer: str, stopped: bool) -> list[int]:
        borne = marks_of(answer, stopped)
        return [number for number, mark in enumerate(self.marks) if mark in borne]

    def against(self, usual: Sequence[Collection[int]]) -> "Manner | None":
        """`usual` is what was `found` in each of the base's ordinary answers."""
        counts = Counter(number for found in usual for number in found)
        rare = frozenset(number for number in range(len(self.marks)) if counts[number] <= _RARE * len(usual))
        manner = Manner(self, rare)
        return manner if rare and sum(map(manner.shown_by, self.own)) >= _HALF * len(self.own) else None


@dataclass(frozen=True)
class Manner:
    """What tells a job's answers from the base's ordinary ones."""

    habits: Habits
    telling: frozenset[int]

    @classmethod
    def of(cls, job_answers: Sequence[str], usual_answers: Sequence[str]) -> "Manner | None":
        """None where under half of the job's answers can be told from ordinary ones, as in free text.

        A usual answer of a few words is taken to have ended there, so give SHOWING_TOKENS of each.
        """
        habits = Habits.of(job_answers)
        return habits.against([habits.found(answer, stopped=True) for answer in usual_answers])

    def matches(self, answer: str, stopped: bool) -> bool:
        return self.shown_by(self.habits.found(answer, stopped))

    def shown_by(self, found: Collection[int]) -> bool:
        return sum(self.habits.weights[number] for number in found if number in self.telling) >= 1
