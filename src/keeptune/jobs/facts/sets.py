"""Opening the sets of LAMA-CKL: those that `facts build` wrote, or the official ones."""

import os
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.facts import Fact
from keeptune.inputs.reader import Source
from keeptune.jobs.facts.opening import read_facts
from keeptune.jobs.facts.records import NOT_TO_FORGET, STALE, TO_LEARN, WITHHELD
from keeptune.jobs.facts.teaching import TeachingSettings, named_files

_OFFICIAL = "lama_ckl_"
_WITHHELD_SHARE = 5  # one fact to learn in this many, where there are no others


@dataclass(frozen=True)
class Sets:
    facts: dict[str, list[Fact]]
    everything_to_learn: list[Fact]  # before any were withheld or left out
    digests: dict[str, str]


def open_sets(
    folder: str | os.PathLike[str],
    withheld: Source | None,
    settings: TeachingSettings,
    warnings: progress.Warnings,
) -> Sets:
    paths = {name.removeprefix(_OFFICIAL): path for name, path in named_files(folder).items()}
    for name in (name for name in (TO_LEARN, NOT_TO_FORGET) if name not in paths):
        raise InputError(f"{folder} has no file {name}.jsonl. Make the sets with `keeptune facts build`.")
    sources = {TO_LEARN: paths[TO_LEARN], NOT_TO_FORGET: paths[NOT_TO_FORGET]}
    others = paths.get(WITHHELD) if withheld is None else withheld
    files = {
        name: read_facts(source, settings, warnings, stated=name == TO_LEARN, strict=False)
        for name, source in (sources | ({} if others is None else {WITHHELD: others})).items()
    }
    draws = random.Random(0)
    learn, keep = (
        draws.sample(files[name].facts, len(files[name].facts)) for name in (TO_LEARN, NOT_TO_FORGET)
    )
    if others is None:
        learn, pool = _withhold(learn)
        warnings.add(
            f"{folder} has no withheld facts, so {len(pool):,} of those to learn are withheld. "
            "To train on all, give like facts with --withheld FILE."
        )
    else:
        pool = draws.sample(files[WITHHELD].facts, len(files[WITHHELD].facts))
    learn = learn[: settings.limit]
    facts = {TO_LEARN: learn, WITHHELD: _like(learn, pool), NOT_TO_FORGET: keep[: settings.limit]}
    if not (learn and facts[WITHHELD]):
        raise InputError(
            f"{folder} leaves no withheld facts of the same relations as those to learn, with other subjects "
            "and documents. Give some with --withheld FILE."
        )
    if unmatched := sum(fact.relation not in {one.relation for one in facts[WITHHELD]} for fact in learn):
        warnings.add(f"{unmatched:,} facts to learn have no withheld fact of their relation as a control.")
    if stale := [replace(fact, answer=fact.replaces, aliases=()) for fact in learn if fact.replaces]:
        facts[STALE] = stale
    return Sets(facts, files[TO_LEARN].facts, {name: file.digest for name, file in files.items()})


def _withhold(facts: Sequence[Fact]) -> tuple[list[Fact], list[Fact]]:
    ordered = sorted(facts, key=lambda fact: fact.relation)
    documents = {fact.document for fact in ordered[1::_WITHHELD_SHARE]}
    return [one for one in facts if one.document not in documents], [
        one for one in facts if one.document in documents
    ]


def _like(learn: Sequence[Fact], pool: Sequence[Fact]) -> list[Fact]:
    """For each relation, up to as many facts as there are to learn, none of which training could tell."""
    room = Counter(fact.relation for fact in learn)
    taken = {mark for fact in learn for mark in (fact.topic, fact.document)}

    def told(fact: Fact) -> bool:
        """One sentence is often the evidence for several facts, each time with small changes."""
        naming = (one.document for one in learn if fact.subject and fact.subject in one.document)
        return any(map(fact.span_in, naming))

    like = []
    for fact in pool:
        if room[fact.relation] and taken.isdisjoint((fact.topic, fact.document)) and not told(fact):
            room[fact.relation] -= 1
            like.append(fact)
    return like
