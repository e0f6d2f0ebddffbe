"""Measuring a model before and after, as `tune` and `check` both do."""

import hashlib
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from keeptune import processes, progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.examples import Examples
from keeptune.inputs.likeness import exchange
from keeptune.measure.answers import (
    ANSWER_TOKENS,
    Question,
    Said,
    ask,
    own_question,
    pair_answers,
    token_list,
)
from keeptune.measure.behaviour import BehaviourEval, Judged
from keeptune.measure.falls import Shares
from keeptune.measure.generations import Prompt, choose_prompts, continue_prompts, pair_generations
from keeptune.measure.probes import Probe, tokens_of
from keeptune.measure.reasoning import reasons_aloud
from keeptune.measure.scoring import Scores, pair, score
from keeptune.measure.statistics import paired_accuracy, summarise_probes
from keeptune.measure.task_score import Attempt, TaskEval
from keeptune.measure.translation import Translation
from keeptune.measure.verdict import judge, judge_budget
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.runs.cache import is_cached, read_cached
from keeptune.runs.records import (
    BEHAVIOURS,
    Behaviour,
    Fault,
    Result,
    RunData,
    TaskResult,
    TaskScore,
    Training,
)
from keeptune.setup.checks import require_known_tokens
from keeptune.setup.prompts import Prompts
from keeptune.setup.run import versions
from keeptune.setup.settings import CheckSettings
from keeptune.setup.tokenizers import own_encoder

_SAMPLED_ROWS = 512
_OTHER_PROMPTS = "the checkpoint has the starting model's answers to other prompts"


class Reading(BaseModel):
    """One model's scores and continuations."""

    scores: Scores
    continuations: list[str]
    reasoning: list[bool]
    answers: list[Said] = []
    behaviour: list[Judged] = []
    interview: str = ""  # the digest of what `behaviour` answers
    task: list[Attempt] = []


def sample_of(examples: Examples) -> list[Tokens]:
    """The same whatever the run's seed, so that runs on one file share the base's answers."""
    chosen = random.Random(0).sample(range(len(examples)), min(len(examples), _SAMPLED_ROWS))
    return [examples[index][1] for index in chosen]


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
    taught: Sequence[Tokens] = ()  # a sample of the training rows, which show the job better than a probe

    def __post_init__(self) -> None:
        if self.prompts and self.encoder.labels:
            raise InputError("A classifier writes no answers. Leave out --prompts.")
        _ = self.questions  # a prompt that cannot be asked is refused before any model is run

    @cached_property
    def questions(self) -> list[Question]:
        """The user's prompts, as tokens."""
        return self._questions(self.encoder)

    def _questions(self, encoder: Encoder) -> list[Question]:
        rows = self.prompts.rows if self.prompts else []
        new_tokens = self.settings.answer_tokens or ANSWER_TOKENS
        return [own_question(row, encoder, self.context_length, new_tokens) for row in rows]

    @cached_property
    def _interview(self) -> BehaviourEval:
        """Behaviour belongs to the built-in set, and is measured where that is."""
        wanted = self.settings.behaviour and any(probe.builtin for probe in self.probes)
        if not wanted:
            return BehaviourEval()
        asked = [item.parts[0] for probe in self._to_learn for item in probe.items if item.has_answer]
        job = [found for row in (*self.taught, *asked) if (found := exchange(row, self.encoder))]
        return BehaviourEval.of(self.encoder, self.context_length, job)

    @cached_property
    def _exam(self) -> TaskEval:
        return TaskEval.of(next(iter(self._to_learn), None), self.encoder, self.context_length)

    @property
    def _to_learn(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.role == "learn"]

    @property
    def cost(self) -> int:
        asked = sum(question.cost for question in self.questions) + self._interview.cost + self._exam.cost
        return sum(probe.cost for probe in self.probes) + asked

    def translation(self, tuned: ModelSource) -> Translation | None:
        """None where the tuned model's tokenizer and template are those that the probes were made with."""
        own = own_encoder(self.encoder, tuned.tokenizer)
        if own is None:
            return None
        translation = Translation(self.probes, self.encoder, own, self.context_length)
        asked = [*self._questions(own), *self._interview.asked_by(own, self.context_length).questions]
        used = {*tokens_of(translation.probes), *(token for question in asked for token in question.ids)}
        require_known_tokens(sorted(used), own, tuned)
        return translation

    def read(
        self, model: Any, objective: TokenObjective, label: str, translation: Translation | None = None
    ) -> Reading:
        """With a `translation`, the model is scored and asked as it will be served."""
        encoder, exam, interview, room = self.encoder, self._exam, self._interview, self.context_length
        scores = finite_scores(model, objective, translation.probes if translation else self.probes, label)
        if translation:
            encoder, scores = translation.encoder, translation.aligned(scores)
            interview = interview.asked_by(encoder, room)
            for probe, other in zip(self.probes, translation.probes, strict=True):
                exam = exam.asked_as(probe, other, encoder, room) if probe.name == exam.probe else exam
        return Reading(
            reasoning=reasons_aloud(model, objective, self.encoder, room, encoder) if scores else [],
            scores=scores,
            task=exam.sit(model, objective, encoder, self.settings.text),
            behaviour=interview.hold(model, objective, encoder, self.settings.text),
            interview=interview.digest,
            answers=ask(model, objective, encoder, self._questions(encoder), "Answering your prompts"),
            continuations=continue_prompts(model, objective, self.encoder, self._prompts()),
        )

    def read_base(self, source: ModelSource, model: Any, objective: TokenObjective) -> Reading:
        """Runs that start from one model and use the same probes share its scores through the cache."""
        if processes.count() > 1:  # their caches may differ, and all must measure or none
            return self.read(model, objective, "the base model")

        def write(path: Path) -> None:
            path.write_text(self.read(model, objective, "the base model").model_dump_json(), encoding="utf-8")

        key = self._base_key(source, model, objective)
        return read_cached("scores", key, write, lambda path: Reading.model_validate_json(path.read_bytes()))

    def knows_base(self, source: ModelSource, model: Any, objective: TokenObjective) -> bool:
        return processes.count() == 1 and is_cached("scores", self._base_key(source, model, objective))

    def _base_key(self, source: ModelSource, model: Any, objective: TokenObjective) -> object:
        rows = hashlib.sha256(repr([(probe.name, probe.items) for probe in self.probes]).encode()).hexdigest()
        return [
            source.digest,
            rows,
            self._prompts(),
            self.questions,
            self._interview.digest,
            self._interview.questions,
            self._exam.questions,
            self.settings.text,
            []
            if self.encoder.labels
            else [self.encoder.end_of_turn, token_list(model.generation_config.eos_token_id)],
            self.encoder.fingerprint(),
            objective,
            model.dtype,
            versions(),
        ]

    def task_score(self, before: Reading, model: Any, objective: TokenObjective) -> TaskScore | None:
        """That of a third model, against the same base, and with no text."""
        attempts = self._exam.sit(model, objective, self.encoder, keep_text=False)
        return self._exam.summarise(before.task, attempts, text=False)

    def evidence(
        self,
        before: Reading,
        after: Reading,
        faults: list[Fault],
        training: Training | None = None,
        lm_eval: Mapping[str, TaskResult] | None = None,
        **about: Any,
    ) -> RunData:
        """`about` holds the fields of the result that measuring knows nothing of."""
        settings = self.settings
        items = pair(self.probes, before.scores, after.scores, self.encoder, settings.text)
        probes, builtin = summarise_probes(self.probes, items)
        reasoning = paired_accuracy(list(zip(before.reasoning, after.reasoning, strict=True)))
        # A trainer's checkpoint holds the starting model's answers, which may be to other prompts.
        if before.interview == after.interview and len(before.behaviour) == len(after.behaviour):
            replies = self._interview.pair(before.behaviour, after.behaviour, settings.text)
            behaviour = self._interview.summarise(replies)
            spillover = self._interview.spillover(before.behaviour, after.behaviour, settings.text)
        else:
            replies, spillover = [], None
            behaviour = Behaviour(passed={}, prompts={}, unmeasured=dict.fromkeys(BEHAVIOURS, _OTHER_PROMPTS))
        task = self._exam.summarise(before.task, after.task, settings.text) if before.task else None
        shares, probes = Shares(task, spillover, behaviour, reasoning, lm_eval or {}).corrected(probes)
        limit = settings.budget
        budget = (
            None if limit is None else judge_budget(probes, builtin, faults, limit, settings.strict, shares)
        )
        result = Result(
            verdict=judge(probes, builtin, faults, limit, training, shares),
            task=task,
            spillover=shares.spillover,
            behaviour=shares.behaviour,
            lm_eval=dict(shares.lm_eval),
            reasoning=shares.reasoning,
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
        return RunData(result=result, items=items, generations=generations, replies=replies)

    def _prompts(self) -> list[Prompt]:
        # A tuned model can recite its data from any prompt.
        return (
            choose_prompts(self.probes, self.context_length)
            if self.settings.text and self.generations and not self.encoder.labels
            else []
        )
