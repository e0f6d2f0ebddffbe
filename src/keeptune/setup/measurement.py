"""Measuring a model before and after, as `tune` and `check` both do, and following its loss in between."""

import hashlib
import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.examples import Examples
from keeptune.inputs.similarity import exchange
from keeptune.measure.answers import (
    ANSWER_TOKENS,
    GeneratedAnswer,
    Prompt,
    Question,
    answering_cost,
    ask,
    choose_prompts,
    continue_prompts,
    measure_reasoning,
    own_question,
    pair_answers,
    pair_generations,
    token_list,
)
from keeptune.measure.behaviour import BehaviourEval, ScoredAnswer
from keeptune.measure.preference import preference_score
from keeptune.measure.probes import Probe, tokens_of
from keeptune.measure.scoring import Retokenization, Score, Scores, pair, score
from keeptune.measure.significance import AnswerMetrics
from keeptune.measure.statistics import paired_accuracy, summarise_probes
from keeptune.measure.task_score import TaskAnswer, TaskEval
from keeptune.measure.verdict import judge, judge_budget
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.runs.cache import is_cached, read_cached
from keeptune.runs.records import (
    BEHAVIOURS,
    Behaviour,
    CurvePoint,
    Fault,
    Result,
    RunData,
    StepLog,
    TaskResult,
    TaskScore,
    Training,
)
from keeptune.setup.faults import own_encoder
from keeptune.setup.rows import require_known_tokens
from keeptune.setup.run import versions
from keeptune.setup.settings import CheckSettings
from keeptune.setup.sources import Prompts
from keeptune.train.method import Method

_SAMPLED_ROWS = 512
_OTHER_PROMPTS = "the checkpoint has the starting model's answers to other prompts"
_CURVE_POINTS = 5
_CURVE_SHARE = 8  # the curve's samples are this many times smaller than the probes


class ModelOutputs(BaseModel):
    """One model's scores, answers and continuations. The cache and a trainer's checkpoint store it."""

    scores: Scores
    continuations: list[str]
    reasoning: list[bool]
    answers: list[GeneratedAnswer] = []
    behaviour: list[ScoredAnswer] = []
    interview: str = ""  # a hash of the prompts that `behaviour` answers
    task: list[TaskAnswer] = []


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
    taught: Sequence[Tokens] = ()  # a sample of the training rows, which show the task better than a probe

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
    def _behaviour(self) -> BehaviourEval:
        """Behaviour belongs to the built-in set, and is measured where that is."""
        wanted = self.settings.behaviour and any(probe.builtin for probe in self.probes)
        if not wanted:
            return BehaviourEval()
        asked = [item.parts[0] for probe in self._to_learn for item in probe.items if item.has_answer]
        job = [found for row in (*self.taught, *asked) if (found := exchange(row, self.encoder))]
        return BehaviourEval.of(self.encoder, self.context_length, job)

    @cached_property
    def _task(self) -> TaskEval:
        return TaskEval.of(next(iter(self._to_learn), None), self.encoder, self.context_length)

    @property
    def _to_learn(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.role == "learn"]

    @property
    def cost(self) -> int:
        asked = answering_cost(self.questions) + self._behaviour.cost + self._task.cost
        return sum(probe.cost for probe in self.probes) + asked

    def translation(self, tuned: ModelSource) -> Retokenization | None:
        """None where the tuned model's tokenizer and template are those that the probes were made with."""
        own = own_encoder(self.encoder, tuned.tokenizer)
        if own is None:
            return None
        translation = Retokenization(self.probes, self.encoder, own, self.context_length)
        asked = [*self._questions(own), *self._behaviour.retokenized(own, self.context_length).questions]
        used = {*tokens_of(translation.probes), *(token for question in asked for token in question.ids)}
        require_known_tokens(sorted(used), own, tuned)
        return translation

    def evals(self, translation: Retokenization | None) -> tuple[TaskEval, BehaviourEval, Encoder]:
        """What a model is asked, and the encoder that renders it."""
        task, room = self._task, self.context_length
        if not translation:
            return task, self._behaviour, self.encoder
        encoder = translation.encoder
        for probe, other in zip(self.probes, translation.probes, strict=True):
            task = task.retokenized(probe, other, encoder, room) if probe.name == task.probe else task
        return task, self._behaviour.retokenized(encoder, room), encoder

    def read(
        self, model: Any, objective: TokenObjective, label: str, translation: Retokenization | None = None
    ) -> ModelOutputs:
        """With a `translation`, the model is scored and asked as it will be served."""
        (task, behaviour, encoder), room = self.evals(translation), self.context_length
        scores = finite_scores(model, objective, translation.probes if translation else self.probes, label)
        scores = translation.aligned(scores) if translation else scores
        return ModelOutputs(
            reasoning=measure_reasoning(model, objective, self.encoder, room, encoder) if scores else [],
            scores=scores,
            task=task.answer(model, objective, encoder, self.settings.text),
            behaviour=behaviour.answer(model, objective, encoder, self.settings.text),
            interview=behaviour.digest,
            answers=ask(model, objective, encoder, self._questions(encoder), "Answering your prompts"),
            continuations=continue_prompts(model, objective, self.encoder, self._prompts()),
        )

    def read_base(
        self, source: ModelSource, model: Any, objective: TokenObjective, label: str = "the base model"
    ) -> ModelOutputs:
        """Runs that start from one model and use the same probes share its scores through the cache."""
        if processes.count() > 1:  # their caches may differ, and all must measure or none
            return self.read(model, objective, label)

        def write(path: Path) -> None:
            path.write_text(self.read(model, objective, label).model_dump_json(), encoding="utf-8")

        key = self._base_key(source, model, objective)
        return read_cached(
            "scores", key, write, lambda path: ModelOutputs.model_validate_json(path.read_bytes())
        )

    def knows_base(self, source: ModelSource, model: Any, objective: TokenObjective) -> bool:
        return processes.count() == 1 and is_cached("scores", self._base_key(source, model, objective))

    def _base_key(self, source: ModelSource, model: Any, objective: TokenObjective) -> object:
        rows = hashlib.sha256(repr([(probe.name, probe.items) for probe in self.probes]).encode()).hexdigest()
        stops = []
        if not self.encoder.labels:
            stops = [self.encoder.end_of_turn, token_list(model.generation_config.eos_token_id)]
        return [
            source.digest,
            rows,
            self._prompts(),
            self.questions,
            self._behaviour.digest,
            self._behaviour.questions,
            self._task.questions,
            self.encoder.template and self.encoder.template.reasoning,
            self.settings.text,
            stops,
            self.encoder.fingerprint(),
            objective,
            model.dtype,
            versions(),
        ]

    def task_score(self, before: ModelOutputs, model: Any, objective: TokenObjective) -> TaskScore | None:
        """That of a third model, against the same base, and with no text."""
        attempts = self._task.answer(model, objective, self.encoder, keep_text=False)
        return self._task.summarise(before.task, attempts, text=False)

    def run_data(
        self,
        before: ModelOutputs,
        after: ModelOutputs,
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
            replies = self._behaviour.pair(before.behaviour, after.behaviour, settings.text)
            behaviour = self._behaviour.summarise(replies)
            spillover = self._behaviour.spillover(before.behaviour, after.behaviour, settings.text)
        else:
            replies, spillover = [], None
            behaviour = Behaviour(passed={}, prompts={}, unmeasured=dict.fromkeys(BEHAVIOURS, _OTHER_PROMPTS))
        task = self._task.summarise(before.task, after.task, settings.text) if before.task else None
        task = preference_score(self.probes, before.scores, after.scores) or task
        shares, probes = AnswerMetrics(task, spillover, behaviour, reasoning, lm_eval or {}).corrected(probes)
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
        wanted = self.settings.text and self.generations and not self.encoder.labels
        return choose_prompts(self.probes, self.context_length) if wanted else []


class LossTrace(Method):
    """Measures the loss on small samples at the steps that are `due`. It does not change training."""

    name = "curve"

    def __init__(self, samples: Sequence[Probe], objective: TokenObjective, due: Collection[int]) -> None:
        super().__init__()
        self._probes, self._objective, self._due = samples, objective, due
        self.losses: dict[int, list[float]] = {}  # by step, a loss for each sample

    @property
    def cost(self) -> int:
        return len(self._due) * sum(probe.cost for probe in self._probes)

    def read(self, model: nn.Module) -> list[float]:
        return self._means(score(model, self._objective, self._probes))

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        if log.step in self._due:
            self.losses[log.step] = self.read(model)
        return False

    def _means(self, scores: Scores) -> list[float]:
        return [mean_loss(scores[probe.name][: len(probe.items)]) for probe in self._probes]

    def state(self) -> dict[str, Tensor]:
        return {
            str(step): torch.tensor(losses, dtype=torch.float64)
            for step, losses in self.losses.items()
            if losses
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.losses = {int(step): losses.tolist() for step, losses in state.items()}


class Curve(LossTrace):
    """One probe of learning and one of forgetting, as changes since the start."""

    def __init__(
        self, probes: Sequence[Probe], objective: TokenObjective, steps: int, probe_tokens: int
    ) -> None:
        firsts = (next((probe for probe in probes if probe.role == role), None) for role in ("learn", "keep"))
        samples = [probe.head(max(1, probe_tokens // _CURVE_SHARE)) for probe in firsts if probe]
        # Denser early on, where the loss changes most.
        due = {math.ceil(steps * (point / _CURVE_POINTS) ** 1.5) for point in range(1, _CURVE_POINTS)}
        super().__init__(samples, objective, due - {steps})

    def points(self, before: ModelOutputs, after: ModelOutputs, last_step: int) -> list[CurvePoint]:
        start = self._means(before.scores)
        losses = {0: start} | self.losses | {last_step: self._means(after.scores)}
        return [
            CurvePoint(
                step=step, probe=probe.name, role=probe.role, change=losses[step][index] - start[index]
            )
            for index, probe in enumerate(self._probes)
            for step in sorted(losses)
        ]


def mean_loss(scores: Sequence[Score]) -> float:
    return sum(sum(item.losses) for item in scores) / sum(len(item.losses) for item in scores)


def probe_loss(model: Any, objective: TokenObjective, probe: Probe) -> float:
    return mean_loss(score(model, objective, [probe])[probe.name])
