"""Facts, with their prompts, answers and documents, and which of them the training data updates."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from keeptune.inputs.rows import Cloze, Content, Row, Skipped, Text

SUBJECT, ANSWER = "[X]", "[Y]"

OUTDATED = "the training data gives this fact another answer, and an intended change is not forgetting"


@dataclass(frozen=True)
class Fact:
    """It is asked by `templates` or by `questions`, or else by its subject and relation alone."""

    answer: str
    subject: str = ""
    relation: str = ""
    relation_label: str = ""
    templates: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    document: str = ""
    answer_start: int | None = None  # in the document
    replaces: str = ""  # the answer that used to be right
    time_variant: bool | None = None

    @property
    def prompts(self) -> list[str]:
        """The texts from which a model is to produce the answer. Each ends just before it."""
        filled = [one.partition(ANSWER)[0].replace(SUBJECT, self.subject).rstrip() for one in self.templates]
        return filled + [f"Question: {question}\nAnswer:" for question in self.questions] or [self.schematic]

    @property
    def schematic(self) -> str:
        """The exact prompt of LAMA-CKL and TemporalWiki. A fact in question form uses its question."""
        if self.questions:
            return self.prompts[0]
        relation = self.relation_label or self.relation
        return f"Guess the object. \n  subject is {self.subject} , relation is {relation} , object is"

    @property
    def topic(self) -> tuple[str, str]:
        """Facts with one topic and different answers contradict each other."""
        return (self.subject, self.relation) if self.subject else (self.prompts[0], "")

    def span_in(self, text: str) -> tuple[int, int] | None:
        """Where `text` gives the answer: the place that the row names, or else the last whole mention."""
        start = self.answer_start
        if start is not None and text == self.document and text.startswith(self.answer, start):
            return start, start + len(self.answer)
        for answer in self.answer, *self.aliases:
            if found := list(re.finditer(mention(answer), text, re.IGNORECASE)):
                return found[-1].span()
        return None

    def as_row(self) -> dict[str, Any]:
        first, *others = self.questions or self.templates or [""]
        row = {
            "subject": self.subject,
            "relation": self.relation,
            "relation_label": self.relation_label,
            "question" if self.questions else "template": first,
            "answer" if self.questions else "object": self.answer,
            "paraphrases": others,
            "aliases": list(self.aliases),
            "replaces": self.replaces,
            "document": self.document,
            "object_start": self.answer_start,
            "time_variant": self.time_variant,
        }
        return {name: value for name, value in row.items() if value not in ("", [], None)}


@dataclass(frozen=True)
class StatedFact(Text):
    """A fact with a document. Training sees the document."""

    fact: Fact


@dataclass(frozen=True)
class BareFact(Cloze):
    fact: Fact


def as_content(fact: Fact) -> Content:
    return StatedFact(fact.document, fact) if fact.document else BareFact(fact.prompts[0], fact.answer, fact)


def fact_of(content: Content) -> Fact | None:
    return content.fact if isinstance(content, StatedFact | BareFact) else None


def as_probe(content: Content) -> Content:
    """A fact is measured by its prompt and answer, never by its document."""
    fact = fact_of(content)
    return Cloze(fact.prompts[0], fact.answer) if fact else content


def mention(name: str) -> str:
    """A pattern for the name as a whole. Only ASCII sets a boundary: other scripts may have no spaces."""
    return rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])"


@dataclass(frozen=True)
class Updates:
    """Facts that the training data changes on purpose. An intended change is not forgetting."""

    answers: dict[tuple[str, str], set[str]]  # the trained answers, by topic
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
    def in_data(cls, reader: Iterable[Row | Skipped]) -> "Updates":
        """Data whose first row is not a fact is not read any further."""
        facts = (fact_of(row.content) for row in reader if isinstance(row, Row))
        first = next(facts, None)
        return cls.of(chain([first], filter(None, facts)) if first else [])

    def outdates(self, row: Row) -> str | None:
        """A row filter for keep files: the reason to skip a fact that the training data contradicts."""
        fact = fact_of(row.content)
        if fact and fact.answer not in self.answers.get(fact.topic, {fact.answer}):
            return OUTDATED
        return None
