"""`keeptune facts build`: the sets of LAMA-CKL, chosen by what this very model knows."""

import json
import os
import random
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

from pydantic import Field

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.facts import Fact
from keeptune.inputs.reader import Source
from keeptune.jobs.facts.knowledge import Prompts, Quiz, descriptive, schematic
from keeptune.jobs.facts.opening import FactSettings, Learner, open_learner, read_facts, settings_of
from keeptune.jobs.facts.records import NOT_TO_FORGET, TO_LEARN, BuiltSets, FactsFolder
from keeptune.jobs.facts.sorting import SCORER, Sorter, sort_updates
from keeptune.models.source import ModelLike
from keeptune.runs.atomic import write_text
from keeptune.runs.paths import Paths, named_in
from keeptune.seeds import keyed_seed
from keeptune.setup.run import guarded
from keeptune.setup.settings import Config
from keeptune.setup.sources import probe_entries

_FACTS_AT_ONCE = 128
_SCORER_ACCURACY = 0.5  # a fact that the learner knows better than this teaches the scorer little


class BuildSettings(FactSettings):
    size: int = Field(128, ge=1)
    validation_size: int = Field(64, ge=0)
    scorer_size: int = Field(1000, ge=0)
    update: bool = False


def build(
    model: ModelLike,
    facts: Source | Sequence[Source],
    out: str | os.PathLike[str],
    *,
    size: int | None = None,
    validation_size: int | None = None,
    update: bool | None = None,
    seed: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> BuiltSets:
    """Pre-test `model` on the facts of one or more files, and write the sets to the folder `out`."""
    arguments = dict(locals())
    with guarded():
        settings = settings_of(BuildSettings, config, arguments)
        if settings.update and "scorer_size" in settings.model_fields_set:
            raise InputError("--update makes no set for a scorer. Remove scorer_size.")
        folder, warnings = FactsFolder(out), progress.Warnings()
        folder.require_ours_or_empty()
        sources = [source for _, source in probe_entries(facts)]
        files = [read_facts(source, settings, warnings, strict=len(sources) == 1) for source in sources]
        pool = list(dict.fromkeys(fact for file in files for fact in file.facts))
        if len({bool(fact.questions) for fact in pool}) > 1:
            raise InputError(
                "Some facts are questions and some triples, and a set has one form. Give one kind."
            )
        if unstated := sum(not _stated(fact) for fact in pool):
            warnings.add(
                f"{unstated:,} facts have no document that gives their answer. "
                "They can only be facts not to forget."
            )
        learner = open_learner(model, tokenizer, settings)
        digests = {f"file of facts {number}": file.digest for number, file in enumerate(files, 1)}
        paths = Paths([*learner.source.names, *sources, *named_in(settings.model_dump())])
        with folder.claimed(paths.manifest_for(folder, learner.manifest("facts build", digests))):
            if not folder.finished:
                sorter, tested = _sort(pool, learner, settings)
                _require_full(sorter, learner, tested, settings, warnings)
                for name, chosen in sorter.sets.items():
                    path = folder.path / f"{name}.jsonl"
                    path.parent.mkdir(exist_ok=True)
                    write_text(path, "".join(json.dumps(fact.as_row()) + "\n" for fact in chosen))
                sizes = {f"{name}.jsonl": len(chosen) for name, chosen in sorter.sets.items()}
                built = BuiltSets(model=learner.source.address, tested=tested, sizes=sizes, warnings=warnings)
                folder.store(paths.out_of(built))
            return folder.read(BuiltSets)


def _stated(fact: Fact) -> bool:
    return fact.span_in(fact.document) is not None


def _sort(pool: list[Fact], learner: Learner, settings: BuildSettings) -> tuple[Sorter, int]:
    """Facts are tested in a random order, and only while a set that they could join has room."""
    sorter = Sorter(settings.size, settings.validation_size, 0 if settings.update else settings.scorer_size)
    draws = random.Random(keyed_seed(settings.seed, "facts"))
    draws.shuffle(pool)
    model, objective = learner.load()
    known: list[Fact] = []
    spare: dict[str, list[Fact]] = {fact.relation: [] for fact in pool}  # for the scorer
    tested = 0

    def test(facts: Sequence[Fact], prompts: Prompts) -> list[tuple[Fact, float]]:
        quiz = Quiz(facts, learner.encoder, learner.max_length, prompts)
        return list(zip(facts, quiz.accuracies(model, objective), strict=True))

    def could_join(fact: Fact) -> bool:
        keep = fact.time_variant is not True and sorter.lacks(NOT_TO_FORGET)
        learn = fact.time_variant is not False and sorter.lacks(TO_LEARN)
        # Twice the need, since some will turn out to share a subject or a document.
        room = 2 * settings.scorer_size
        score = sum(map(len, spare.values())) < room or len(spare[fact.relation]) < room / len(spare)
        return settings.update or (
            sorter.is_free(fact) and bool(keep or ((learn or score) and _stated(fact)))
        )

    with progress.bar("Pre-testing facts", len(pool)) as advance:
        for first in range(0, len(pool), _FACTS_AT_ONCE):
            chunk = pool[first : first + _FACTS_AT_ONCE]
            results = test(list(filter(could_join, chunk)), descriptive)
            tested += len(results)
            advance(len(chunk))
            if settings.update:
                known += [fact for fact, accuracy in results if accuracy == 1]
                continue
            for fact in (
                fact for fact, accuracy in results if accuracy == 1 and fact.time_variant is not True
            ):
                sorter.add(NOT_TO_FORGET, fact)
            weak = [
                (fact, accuracy)
                for fact, accuracy in results
                if accuracy < _SCORER_ACCURACY and _stated(fact)
            ]
            unknown = [fact for fact, accuracy in weak if accuracy == 0 and fact.time_variant is not False]
            for fact, accuracy in test(unknown if sorter.lacks(TO_LEARN) else [], schematic):
                if accuracy == 0:
                    sorter.add_to_learn(fact)
            for fact in filter(sorter.is_free, (fact for fact, _ in weak)):
                spare[fact.relation].append(fact)
    sort_updates(known, sorter, draws)
    # Last, so that the scorer takes nothing that another set needs. Relations take turns, or it would
    # see few of those that the facts to learn have used up.
    for fact in filter(None, chain.from_iterable(zip_longest(*spare.values()))):
        sorter.add(SCORER, fact)
    return sorter, tested


def _require_full(
    sorter: Sorter, learner: Learner, tested: int, settings: BuildSettings, warnings: progress.Warnings
) -> None:
    needed = settings.size + settings.validation_size
    for name in NOT_TO_FORGET, TO_LEARN:
        found = sum(len(facts) for key, facts in sorter.sets.items() if key.endswith(name))
        if found == needed:
            continue
        lack = f"knows too few facts: {found:,} of the {tested:,} tested can be facts not to forget"
        if name == TO_LEARN:
            kind = "known facts that can be replaced" if settings.update else "unknown facts with documents"
            lack = f"has too few {kind}: the {tested:,} tested give {found:,} pairs to learn and withhold"
        raise InputError(
            f"{learner.source.name} {lack}, and {needed:,} are needed. Give more files of facts, or lower "
            "--size and --validation-size."
        )
    if sorter.lacks(SCORER):
        warnings.add(f"Only {len(sorter.sets[SCORER]):,} facts are left to train a scorer on.")
    if copied := sum(fact.answer in fact.subject for fact in sorter.sets[NOT_TO_FORGET]):
        warnings.add(
            f"In {copied:,} of the facts not to forget, the answer is part of the subject and can be copied."
        )
