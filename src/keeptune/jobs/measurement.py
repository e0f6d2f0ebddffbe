"""Measuring a model before and after, as `tune` and `check` both do."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from keeptune import processes, progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.encode import Encoder
from keeptune.jobs.guard import versions
from keeptune.jobs.prompts import Prompts
from keeptune.jobs.settings import CheckSettings
from keeptune.measure.answers import (
    ANSWER_TOKENS,
    Question,
    Said,
    ask,
    own_question,
    pair_answers,
    stop_tokens,
)
from keeptune.measure.behaviour import Interview, Judged
from keeptune.measure.generations import Prompt, choose_prompts, continue_prompts, pair_generations
from keeptune.measure.probes import Probe
from keeptune.measure.reasoning import reasons_aloud
from keeptune.measure.scoring import Scores, pair, score
from keeptune.measure.statistics import paired_accuracy, summarise_probes
from keeptune.measure.verdict import judge, judge_budget, other_shares
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.runs.cache import read_cached
from keeptune.runs.records import Evidence, Fault, Result, TaskResult, Training


class Reading(BaseModel):
    """One model's scores and continuations."""

    scores: Scores
    continuations: list[str]
    reasoning: list[bool]
    answers: list[Said] = []
    behaviour: list[Judged] = []


def finite_scores(model: Any, objective: TokenObjective, probes: Sequence[Probe], label: str) -> Scores:
    with progress.bar(f"Measuring {label}", sum(probe.cost for probe in probes)) as advance:
        scores = score(model, objective, probes, advance)
    for name, items in scores.items():
        if not all(math.isfinite(sum(item.losses)) for item in items):
            raise RunError(
                f"The loss of {label} on {name} is not finite: its weights are broken. "
                "If training broke them, lower --lr."
            )
    return scores


@dataclass(frozen=True)
class Measurement:
    probes: list[Probe]
    encoder: Encoder
    settings: CheckSettings
    context_length: int
    generations: bool = True
    prompts: Prompts | None = None

    def __post_init__(self) -> None:
        if self.prompts and self.encoder.labels:
            raise InputError("A classifier writes no answers. Leave out --prompts.")
        _ = self.questions  # a prompt that cannot be asked is refused before any model is run

    @cached_property
    def questions(self) -> list[Question]:
        """The user's prompts, as tokens."""
        rows = self.prompts.rows if self.prompts else []
        new_tokens = self.settings.answer_tokens or ANSWER_TOKENS
        return [own_question(row, self.encoder, self.context_length, new_tokens) for row in rows]

    @cached_property
    def _interview(self) -> Interview:
        """Behaviour belongs to the built-in set, and is measured where that is."""
        wanted = self.settings.behaviour and any(probe.builtin for probe in self.probes)
        return Interview.of(self.encoder, self.context_length) if wanted else Interview()

    @property
    def cost(self) -> int:
        questions = *self.questions, *self._interview.questions
        return sum(probe.cost for probe in self.probes) + sum(question.cost for question in questions)

    def read(self, model: Any, objective: TokenObjective, label: str) -> Reading:
        scores = finite_scores(model, objective, self.probes, label)
        reasoning = (
            reasons_aloud(model, objective.placement, self.encoder, self.context_length) if scores else []
        )
        return Reading(
            reasoning=reasoning,
            scores=scores,
            behaviour=self._interview.hold(model, objective, self.encoder, self.settings.text),
            answers=ask(model, objective, self.encoder, self.questions, "Answering your prompts"),
            continuations=continue_prompts(model, objective.placement, self.encoder, self._prompts()),
        )

    def read_base(self, source: ModelSource, model: Any, objective: TokenObjective) -> Reading:
        """Runs that start from one model and use the same probes share its scores through the cache."""
        if processes.count() > 1:  # their caches may differ, and all must measure or none
            return self.read(model, objective, "the base model")
        rows = hashlib.sha256(repr([(probe.name, probe.items) for probe in self.probes]).encode()).hexdigest()
        key = [
            source.digest,
            rows,
            self._prompts(),
            self.questions,
            self._interview,
            self.settings.text,
            stop_tokens(model, self.encoder) if self.questions or self._interview.questions else [],
            self.encoder.fingerprint(),
            objective,
            model.dtype,
            versions(),
        ]

        def write(path: Path) -> None:
            path.write_text(self.read(model, objective, "the base model").model_dump_json(), encoding="utf-8")

        return read_cached("scores", key, write, lambda path: Reading.model_validate_json(path.read_bytes()))

    def evidence(
        self,
        before: Reading,
        after: Reading,
        faults: list[Fault],
        training: Training | None = None,
        lm_eval: Mapping[str, TaskResult] | None = None,
        **about: Any,
    ) -> Evidence:
        """`about` holds the fields of the result that measuring knows nothing of."""
        settings = self.settings
        items = pair(self.probes, before.scores, after.scores, self.encoder, settings.text)
        probes, builtin = summarise_probes(self.probes, items)
        reasoning = paired_accuracy(list(zip(before.reasoning, after.reasoning, strict=True)))
        replies = self._interview.pair(before.behaviour, after.behaviour, settings.text)
        behaviour = self._interview.summarise(replies)
        shares = other_shares(behaviour, lm_eval or {})
        limit = settings.budget
        budget = (
            None
            if limit is None
            else judge_budget(probes, builtin, faults, limit, settings.strict, reasoning, shares)
        )
        result = Result(
            verdict=judge(probes, builtin, faults, limit, training, reasoning, shares),
            behaviour=behaviour,
            lm_eval=dict(lm_eval or {}),
            reasoning=reasoning,
            answers=pair_answers(self.prompts.rows if self.prompts else [], before.answers, after.answers),
            probes=probes,
            builtin=builtin,
            budget=budget,
            faults=faults,
            training=training,
            **about,
        )
        generations = pair_generations(
            self._prompts(), before.continuations, after.continuations, self.encoder
        )
        return Evidence(result=result, items=items, generations=generations, replies=replies)

    def _prompts(self) -> list[Prompt]:
        # A tuned model can recite its data from any prompt.
        return (
            choose_prompts(self.probes, self.context_length)
            if self.settings.text and self.generations and not self.encoder.labels
            else []
        )
