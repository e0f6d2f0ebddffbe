"""Sorting pre-tested facts into the sets of LAMA-CKL, or into sets that update what the model knows."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from keeptune.inputs.facts import Fact, mention
from keeptune.jobs.facts.records import NOT_TO_FORGET, SETS, TO_LEARN, WITHHELD

SCORER, VALIDATION = "scorer", "validation/"


class Sorter:
    """No two of its sets share a document or a subject."""

    def __init__(self, size: int, validation_size: int, scorer_size: int) -> None:
        self._groups = [group for group, count in (("", size), (VALIDATION, validation_size)) if count]
        self.wanted = {
            group + name: validation_size if group else size for group in self._groups for name in SETS
        }
        self.wanted |= {SCORER: scorer_size} if scorer_size else {}
        self.sets: dict[str, list[Fact]] = {name: [] for name in self.wanted}
        self._taken: set[str] = set()
        self._waiting: dict[str, Fact] = {}  # by relation: a fact that has no partner yet

    def lacks(self, name: str) -> str | None:
        """The first set of that kind that is not full."""
        names = [name] if name == SCORER else [group + name for group in self._groups]
        return next((one for one in names if len(self.sets.get(one, ())) < self.wanted.get(one, 0)), None)

    def is_free(self, fact: Fact) -> bool:
        return self._taken.isdisjoint(_marks(fact))

    def add(self, name: str, fact: Fact) -> None:
        if (target := self.lacks(name)) and self.is_free(fact):
            self._taken |= _marks(fact)
            self.sets[target].append(fact)

    def add_to_learn(self, fact: Fact) -> None:
        """They come in pairs of one relation, so that the withheld facts are like those to learn."""
        if not ((target := self.lacks(TO_LEARN)) and self.is_free(fact)):
            return
        self._taken |= _marks(fact)
        if (other := self._waiting.pop(fact.relation, None)) is None:
            self._waiting[fact.relation] = fact
            return
        learned, withheld = self.sets[target], self.sets[target.replace(TO_LEARN, WITHHELD)]
        # A withheld fact must not be read in another's document.
        told = any(_names(one.document, fact) for one in (*learned, other))
        if not told and not any(_names(other.document, one) for one in withheld):
            learned.append(other)
            withheld.append(fact)


def sort_updates(known: Sequence[Fact], sorter: Sorter, draws: random.Random) -> None:
    """Known facts get another answer of their relation. Neighbours come from those that are left."""
    answers: dict[str, set[str]] = defaultdict(set)
    for fact in known:
        answers[fact.relation].add(fact.answer)
    for fact in known:
        others = sorted(answers[fact.relation] - {fact.answer, *fact.aliases})
        stated = re.search(mention(fact.answer), fact.document)
        # Replacing an answer that is part of its subject would rename the subject.
        if others and stated and fact.answer not in fact.subject:
            sorter.add_to_learn(_updated(fact, draws.choice(others)))
    changed = [fact for name, facts in sorter.sets.items() if name.endswith(TO_LEARN) for fact in facts]
    relations = {fact.relation for fact in changed}

    def flaws(fact: Fact) -> tuple[bool, ...]:
        """A rewritten document may contradict it, its answer can be copied, or it is no neighbour."""
        named = any(_names(one.document, fact) for one in changed)
        return named, fact.answer in fact.subject, fact.relation not in relations

    for fact in sorted(known, key=flaws):
        sorter.add(NOT_TO_FORGET, fact)


def _updated(fact: Fact, answer: str) -> Fact:
    """Many documents only mention the answer in passing, and would not tell of a change if rewritten."""
    if fact.subject and fact.relation_label:
        text = f"There is news of {fact.subject}, whose {fact.relation_label} is now {answer}."
    else:
        text = re.sub(mention(fact.answer), lambda _: answer, fact.document)
    return replace(fact, answer=answer, aliases=(), replaces=fact.answer, document=text, answer_start=None)


def _marks(fact: Fact) -> set[str]:
    return {fact.topic[0], fact.document} - {""}


def _names(document: str, fact: Fact) -> bool:
    return bool(fact.subject) and fact.subject in document
