"""`keeptune facts build`: the sets of LAMA-CKL, chosen by testing what the model itself knows."""

import json
import os
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from pydantic import Field

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.facts import Fact, mention
from keeptune.inputs.reader import Source
from keeptune.jobs.facts.evaluation import FactEval, Prompts, descriptive, schematic
from keeptune.jobs.facts.inputs import BaseLM, FactSettings, read_facts
from keeptune.jobs.facts.records import NOT_TO_FORGET, SETS, TO_LEARN, WITHHELD, BuiltSets, FactsFolder
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.atomic import write_text
from keeptune.seeds import keyed_seed
from keeptune.setup.run import guarded
from keeptune.setup.settings import Config
from keeptune.setup.settings import build as build_settings
from keeptune.setup.sources import probe_entries

SCORER, VALIDATION = "scorer", "validation/"
_FACTS_AT_ONCE = 128
_SCORER_ACCURACY = 0.5  # a fact that the model knows better than this teaches the scorer little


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
        settings = build_settings(BuildSettings, config, arguments)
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
        lm = BaseLM(ModelSource(model, settings.trust_remote_code, tokenizer), settings)
        digests = {f"file of facts {number}": file.digest for number, file in enumerate(files, 1)}
        with lm.open_run(folder, "facts build", digests, sources) as paths:
            if not folder.finished:
                builder, tested = _pre_test(pool, lm, settings)
                _require_full(builder, lm, tested, settings, warnings)
                for name, chosen in builder.sets.items():
                    path = folder.path / f"{name}.jsonl"
                    path.parent.mkdir(exist_ok=True)
                    write_text(path, "".join(json.dumps(fact.as_row()) + "\n" for fact in chosen))
                sizes = {f"{name}.jsonl": len(chosen) for name, chosen in builder.sets.items()}
                built = BuiltSets(model=lm.source.address, tested=tested, sizes=sizes, warnings=warnings)
                folder.store(paths.out_of(built))
            return folder.read(BuiltSets)


class SetBuilder:
    """Fills the sets so that no two facts share a document or a subject."""

    def __init__(self, size: int, validation_size: int, scorer_size: int) -> None:
        sizes = {"": size, VALIDATION: validation_size}  # by the prefix of a set's name
        self._groups = [group for group, count in sizes.items() if count]
        self.wanted = {group + name: sizes[group] for group in self._groups for name in SETS}
        self.wanted |= {SCORER: scorer_size} if scorer_size else {}
        self.sets: dict[str, list[Fact]] = {name: [] for name in self.wanted}
        self._taken: set[str] = set()
        self._waiting: dict[str, Fact] = {}  # by relation: a fact that has no partner yet

    def unfilled(self, name: str) -> str | None:
        """The first set of that kind, for testing or for validation, that is not full."""
        names = [name] if name == SCORER else [group + name for group in self._groups]
        return next((one for one in names if len(self.sets.get(one, ())) < self.wanted.get(one, 0)), None)

    def is_unused(self, fact: Fact) -> bool:
        return self._taken.isdisjoint(_keys(fact))

    def add(self, name: str, fact: Fact) -> None:
        if (target := self.unfilled(name)) and self.is_unused(fact):
            self._taken |= _keys(fact)
            self.sets[target].append(fact)

    def add_to_learn(self, fact: Fact) -> None:
        """Facts join in pairs of one relation, so that the withheld facts are like those to learn."""
        if not ((target := self.unfilled(TO_LEARN)) and self.is_unused(fact)):
            return
        self._taken |= _keys(fact)
        if (other := self._waiting.pop(fact.relation, None)) is None:
            self._waiting[fact.relation] = fact
            return
        learned, withheld = self.sets[target], self.sets[target.replace(TO_LEARN, WITHHELD)]
        # A withheld fact must not be read in another's document.
        told = any(_mentions_subject(one.document, fact) for one in (*learned, other))
        if not told and not any(_mentions_subject(other.document, one) for one in withheld):
            learned.append(other)
            withheld.append(fact)


def _stated(fact: Fact) -> bool:
    return fact.span_in(fact.document) is not None


def _pre_test(pool: list[Fact], lm: BaseLM, settings: BuildSettings) -> tuple[SetBuilder, int]:
    """Facts are tested in a random order, and only while a set that they could join has room."""
    builder = SetBuilder(
        settings.size, settings.validation_size, 0 if settings.update else settings.scorer_size
    )
    draws = random.Random(keyed_seed(settings.seed, "facts"))
    draws.shuffle(pool)
    model, objective = lm.load()
    known: list[Fact] = []
    spare: dict[str, list[Fact]] = {fact.relation: [] for fact in pool}  # for the scorer
    tested = 0

    def test(facts: Sequence[Fact], prompts: Prompts) -> list[tuple[Fact, float]]:
        accuracies = FactEval(facts, lm.encoder, lm.max_length, prompts).accuracies(model, objective)
        return list(zip(facts, accuracies, strict=True))

    def could_join(fact: Fact) -> bool:
        keep = fact.time_variant is not True and builder.unfilled(NOT_TO_FORGET)
        learn = fact.time_variant is not False and builder.unfilled(TO_LEARN)
        # Twice the need, since some will turn out to share a subject or a document.
        room = 2 * settings.scorer_size
        score = sum(map(len, spare.values())) < room or len(spare[fact.relation]) < room / len(spare)
        return settings.update or (
            builder.is_unused(fact) and bool(keep or ((learn or score) and _stated(fact)))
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
            for fact, accuracy in results:
                if accuracy == 1 and fact.time_variant is not True:
                    builder.add(NOT_TO_FORGET, fact)
            weak = [(fact, right) for fact, right in results if right < _SCORER_ACCURACY and _stated(fact)]
            unknown = [fact for fact, accuracy in weak if accuracy == 0 and fact.time_variant is not False]
            for fact, accuracy in test(unknown if builder.unfilled(TO_LEARN) else [], schematic):
                if accuracy == 0:
                    builder.add_to_learn(fact)
            for fact in filter(builder.is_unused, (fact for fact, _ in weak)):
                spare[fact.relation].append(fact)
    add_updates(known, builder, draws)
    # Last, so that the scorer takes nothing that another set needs. Relations take turns, or it would
    # see few of those that the facts to learn have used up.
    for fact in filter(None, chain.from_iterable(zip_longest(*spare.values()))):
        builder.add(SCORER, fact)
    return builder, tested


def _require_full(
    builder: SetBuilder, lm: BaseLM, tested: int, settings: BuildSettings, warnings: progress.Warnings
) -> None:
    needed = settings.size + settings.validation_size
    for name in NOT_TO_FORGET, TO_LEARN:
        found = sum(len(facts) for key, facts in builder.sets.items() if key.endswith(name))
        if found == needed:
            continue
        lack = f"knows too few facts: {found:,} of the {tested:,} tested can be facts not to forget"
        if name == TO_LEARN:
            kind = "known facts that can be replaced" if settings.update else "unknown facts with documents"
            lack = f"has too few {kind}: the {tested:,} tested give {found:,} pairs to learn and withhold"
        raise InputError(
            f"{lm.source.name} {lack}, and {needed:,} are needed. Give more files of facts, or lower "
            "--size and --validation-size."
        )
    if builder.unfilled(SCORER):
        warnings.add(f"Only {len(builder.sets[SCORER]):,} facts are left to train a scorer on.")
    if copied := sum(fact.answer in fact.subject for fact in builder.sets[NOT_TO_FORGET]):
        warnings.add(
            f"In {copied:,} of the facts not to forget, the answer is part of the subject and can be copied."
        )


def add_updates(known: Sequence[Fact], builder: SetBuilder, draws: random.Random) -> None:
    """Known facts get another answer of their relation. Neighbours come from those that are left."""
    answers: dict[str, set[str]] = defaultdict(set)
    for fact in known:
        answers[fact.relation].add(fact.answer)
    for fact in known:
        others = sorted(answers[fact.relation] - {fact.answer, *fact.aliases})
        stated = re.search(mention(fact.answer), fact.document)
        # Replacing an answer that is part of its subject would rename the subject.
        if others and stated and fact.answer not in fact.subject:
            builder.add_to_learn(_updated(fact, draws.choice(others)))
    changed = [fact for name, facts in builder.sets.items() if name.endswith(TO_LEARN) for fact in facts]
    relations = {fact.relation for fact in changed}

    def flaws(fact: Fact) -> tuple[bool, ...]:
        """A rewritten document may contradict it, its answer can be copied, or it is no neighbour."""
        named = any(_mentions_subject(one.document, fact) for one in changed)
        return named, fact.answer in fact.subject, fact.relation not in relations

    for fact in sorted(known, key=flaws):
        builder.add(NOT_TO_FORGET, fact)


def _updated(fact: Fact, answer: str) -> Fact:
    """Many documents only mention the answer in passing, and would not tell of a change if rewritten."""
    if fact.subject and fact.relation_label:
        text = f"There is news of {fact.subject}, whose {fact.relation_label} is now {answer}."
    else:
        text = re.sub(mention(fact.answer), lambda _: answer, fact.document)
    return replace(fact, answer=answer, aliases=(), replaces=fact.answer, document=text, answer_start=None)


def _keys(fact: Fact) -> set[str]:
    return {fact.topic[0], fact.document} - {""}


def _mentions_subject(document: str, fact: Fact) -> bool:
    return bool(fact.subject) and fact.subject in document
