"""Facts that the training data changes on purpose. An intended change is not forgetting."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from keeptune.inputs.facts import Fact, fact_of, mention
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Row

OUTDATED = "the training data gives this fact another answer, and an intended change is not forgetting"


@dataclass(frozen=True)
class Updates:
    answers: dict[tuple[str, str], set[str]]  # those that are taught, by topic
    subjects: re.Pattern[str] | None  # of the facts that say what they replace

    @classmethod
    def of(cls, facts: Iterable[Fact]) -> "Updates":
        answers: dict[tuple[str, str], set[str]] = {}
        names = set()
        for fact in facts:
            answers.setdefault(fact.topic, set()).update([fact.answer, *fact.aliases])
            if fact.replaces:
                names.add(fact.subject or fact.replaces)
        return cls(answers, re.compile("|".join(map(mention, sorted(names)))) if names else None)

    @classmethod
    def in_data(cls, reader: Reader) -> "Updates":
        """Data whose first row is no fact is not read any further."""

        def facts() -> Iterable[Fact | None]:
            return (fact_of(row.content) for row in reader if isinstance(row, Row))

        return cls.of(filter(None, facts()) if any(islice(facts(), 1)) else [])

    def outdates(self, row: Row) -> str | None:
        """Why a row to keep is not measured, if it is not."""
        fact = fact_of(row.content)
        if fact and fact.answer not in self.answers.get(fact.topic, {fact.answer}):
            return OUTDATED
        return None
