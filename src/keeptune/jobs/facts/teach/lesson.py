"""What a run teaches: the documents' passages, and those of earlier teachings that still stand."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

from keeptune import progress
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.statements import Passage, Statement, passages_in
from keeptune.jobs.facts.teach.words import FUNCTION_WORDS, WORD, Words
from keeptune.jobs.tune.history import without_rows
from keeptune.jobs.tune.plan import Plan
from keeptune.reporting.formats import count
from keeptune.runs.history import StoredTokens
from keeptune.seeds import keyed_seed

T = TypeVar("T")

METHOD = "recall"
NEW_TURNS = 4  # that a new statement gets, for each of one that is only reviewed
_NEIGHBOUR_TURNS = 2  # in a passage with a new statement, which would otherwise draw their questions
_ALIKE = 0.5  # of two statements' words, for one to be a version of the other
_CANDIDATES = 50  # for each of a statement's three rarest words
_FIELD = re.compile(r"[\w-]+( \w+)?: ")


@dataclass(frozen=True)
class Lesson:
    passages: list[Passage]
    words: Words
    taught: frozenset[tuple[str, str]] = frozenset()  # the topics and texts of earlier teachings

    def turns(self, *statements: Statement) -> int:
        if any(map(self.is_new, statements)):
            return NEW_TURNS
        return 1 if self._in_changed_passages.isdisjoint(statements) else _NEIGHBOUR_TURNS

    def is_new(self, statement: Statement) -> bool:
        return _key(statement) not in self.taught

    @cached_property
    def _in_changed_passages(self) -> set[Statement]:
        changed = (passage for passage in self.passages if any(map(self.is_new, passage.statements)))
        return {one for passage in changed for one in passage.statements}

    @cached_property
    def statements(self) -> list[tuple[Statement, Passage]]:
        return [(one, passage) for passage in self.passages for one in passage.statements]

    def covers(self, question: str) -> bool:
        """It names a passage's subject, or one statement has half of its words and may be the answer."""
        if not self._subjects.isdisjoint(self.words.names(question)):
            return True
        asked = _stems(question)
        shared = Counter(place for word in asked for place in self._places.get(word, ()))
        return 2 * max(shared.values(), default=0) >= len(asked)

    @cached_property
    def _subjects(self) -> set[str | None]:
        return {*map(self.words.subject, self.passages)}

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, (statement, _) in enumerate(self.statements):
            for word in _stems(statement.standalone):
                places[word].append(place)
        return places


class Rota(Generic[T]):
    """Goes through its entries in a new order each time, so that all are practised alike."""

    def __init__(self, entries: Sequence[T], turns: Callable[[T], int], seed: int) -> None:
        indices = [index for index, one in enumerate(entries) for _ in range(turns(one))]
        if len(indices) == NEW_TURNS * len(entries):
            indices = [*range(len(entries))]
        self._entries, self._size = entries, len(indices)
        self._order = lru_cache(2)(
            lambda lap: random.Random(keyed_seed(seed, lap)).sample(indices, len(indices))
        )

    def at(self, step: int, each: int) -> list[T]:
        return [self._entries[index] for index in self._drawn(range(step, step + 1), each)]

    def left_out(self, steps: range, each: int) -> list[T]:
        drawn = set(self._drawn(steps, each))
        return [one for index, one in enumerate(self._entries) if index not in drawn]

    def _drawn(self, steps: range, each: int) -> list[int]:
        places = (divmod(place, self._size) for place in range(steps.start * each, steps.stop * each))
        return [self._order(lap)[place] for lap, place in places]


def lesson_for(plan: Plan, passages: list[Passage]) -> tuple[Lesson, Plan]:
    """With the plan that neither replays nor measures what is revised: a wanted change is not forgetting."""
    encoder, history = plan.language.encoder, plan.history
    words = Words(passages, encoder)
    if not history.stages:
        return Lesson(passages, words), plan
    last_methods = plan.base.run.manifest().settings["method"] if plan.base.run else []
    earlier: list[Passage] = []  # what the model was last told of each thing
    said: set[tuple[str, str]] = set()  # and all that it was ever told
    for record in reversed(history.stages):
        methods = record.figures.methods if record.figures else last_methods * (record is history.stages[-1])
        if record.passages or METHOD in methods:
            rows = [*record.rows, *(part for item in record.probe for part in item.parts)]
            texts, later = dict.fromkeys(_text(row.ids, encoder) for row in rows), Versions(earlier, words)
            told = [one for text in texts for one in passages_in(text)]
            earlier += [one for one in told if not later.replace(one)]
            said.update(_key(one) for passage in told for one in passage.statements)
    versions = Versions(passages, words)
    standing = [one for one in earlier if not versions.replace(one)]
    taught = frozenset(_key(one) for passage in earlier for one in passage.statements)
    lesson = Lesson(passages + standing, words, taught)

    outdated = said - {_key(one) for one, _ in lesson.statements}

    def passages_of_row(row: Tokens | StoredTokens) -> list[Passage]:
        return passages_in(_text(row.ids, encoder)) if all(row.trained[1:]) else []

    def is_outdated(row: Tokens | StoredTokens) -> bool:
        """These documents or those of a teaching in between have replaced a statement of it."""
        return any(_key(one) in outdated for passage in passages_of_row(row) for one in passage.statements)

    def is_revised(row: Tokens) -> bool:
        return is_outdated(row) or any(map(versions.replace, passages_of_row(row)))

    own = {probe.name for probe in history.probes()}
    probes = [
        probe
        for probe in plan.probes
        if probe.name not in own or not any(is_revised(part) for item in probe.items for part in item.parts)
    ]
    replayed = ([row for row in rows if not is_revised(row)] for rows in plan.language.earlier_rows)
    language = replace(plan.language, earlier_rows=[rows for rows in replayed if rows])
    if taught:
        _describe(lesson, len(standing))
    measurement = replace(plan.measurement, probes=probes)
    history = replace(history, stages=[without_rows(record, is_outdated) for record in history.stages])
    return lesson, replace(plan, probes=probes, measurement=measurement, language=language, history=history)


def _describe(lesson: Lesson, others: int) -> None:
    new = sum(lesson.is_new(one) for one, _ in lesson.statements)
    progress.note(
        f"New or changed: {new:,} of {count(len(lesson.statements), 'statement')}. The rest are reviewed."
    )
    if others:
        progress.note(
            f"{count(others, 'passage')} of earlier teaching, not among these documents, will be kept. "
            "For a model without them, teach the original model again."
        )


def _key(statement: Statement) -> tuple[str, str]:
    return statement.topic, " ".join(statement.text.split())


def _text(ids: list[int], encoder: Encoder) -> str:
    return encoder.decode([token for token in ids if token not in encoder.control]).lstrip(" ")


class Versions:
    """Finds the earlier passages that these are new versions of, changed or not."""

    def __init__(self, passages: Sequence[Passage], words: Words) -> None:
        self._words, self._topics = words, {passage.topic for passage in passages} - {""}
        self._having: dict[str, list[tuple[frozenset[str], str | None]]] = defaultdict(list)
        for passage in passages:
            for own in (_content(one.text) for one in passage.statements):
                for word in own:
                    self._having[word].append((own, words.subject(passage)))

    def replace(self, earlier: Passage) -> bool:
        """They have its headings, or say much the same of the same subject."""
        subject = self._words.subject(earlier)

        def is_restated(own: frozenset[str]) -> bool:
            rarest = sorted(filter(None, map(self._having.get, own)), key=len)[:3]
            return any(
                other == own or (about == subject and len(own & other) >= _ALIKE * len(own | other))
                for found in rarest
                for other, about in found[:_CANDIDATES]
            )

        # Documents on different things share fields such as "Status: Approved."
        telling = (one.text for one in earlier.statements if not (earlier.topic and _FIELD.match(one.text)))
        restated = [is_restated(_content(text)) for text in telling]
        return earlier.topic in self._topics or 2 * sum(restated) >= max(1, len(restated))


def _stems(text: str) -> set[str]:
    return {word.removesuffix("s")[:5] for word in _content(text)}


def _content(text: str) -> frozenset[str]:
    return frozenset(WORD.findall(text.lower())) - FUNCTION_WORDS
