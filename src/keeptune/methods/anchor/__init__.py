"""The default protection: stay close to the starting model on text that it writes itself.

    loss = task loss + strength * weighted mean over replayed positions of KL(starting model || model)

The rule follows Marek et al. (arXiv 2605.26097), with six departures:

- The KL covers the starting model's likeliest tokens and the mass of the rest (`models/losses.py`). Those are
  computed ahead and cached (`teacher.py`), so a step runs only the trained model.
- A chat model is also held to its answers to many different prompts (`answers.py`).
- Their samples all begin at the start token. A model forgets at prefixes and lengths that replay lacks, so
  here the samples are cut into crops of many offsets and lengths (`replay.py`).
- Steps are damped along the directions that the samples and answers depend on most (`damping.py`).
- Adam's momentum is lowered. With the usual one, the weights keep moving away for some ten steps after the KL
  has begun to pull them back.
- The update is shortened as far as the new data allows: on answers step by step, and on documents at the
  end (`trimming.py`). An update on preference pairs is left whole: a few pairs' loss is too noisy to go by.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from os.path import commonprefix
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate, joined
from keeptune.inputs.encode import Encoder, Tokens, document
from keeptune.inputs.similarity import Exchange, exchange
from keeptune.measure.answers import after_reasoning
from keeptune.measure.task_score import choose_metric
from keeptune.methods.anchor.answers import COST, BaseAnswers
from keeptune.methods.anchor.damping import PASSES, damp, damp_adapters, damped_step, fit_damping, relaxed
from keeptune.methods.anchor.earlier import EarlierAnswers
from keeptune.methods.anchor.layers import linear_layers
from keeptune.methods.anchor.replay import UsesOldText
from keeptune.methods.anchor.teacher import FORWARD_COST, from_teacher, once, predictions, was_computed
from keeptune.methods.anchor.trimming import least_learned_batches, trim
from keeptune.methods.updates import Interpolation, line_start
from keeptune.models.adapters import trained_share
from keeptune.models.dpo import DPO, chosen_rows
from keeptune.models.losses import with_soft_targets
from keeptune.models.objectives import TokenObjective, total_loss
from keeptune.models.sharding import whole
from keeptune.runs.records import StepLog
from keeptune.seeds import keyed_seed
from keeptune.train.method import MethodSettings, Stage, with_fixed_weights

_FEWEST_TO_FIT_DAMPING, _MOST_TO_FIT_DAMPING = 768, 3072  # tokens; between them, half of all replayed
_DRAWS_FOR_DRIFT = 1, 2
_USUAL_TRIM, _USUAL_PROMPTS, _USUAL_MOMENTUM = 0.015, 6, 0.5
_ADAMS_MOMENTUM = 0.9
_ROWS_SURVEYED = 2000
_USUAL_START = 48  # tokens that rows share anyway, such as a chat template's
_FEW_ANSWERS = 0.1  # of the rows; with fewer, the data counts as documents
# Nats per answer. The training loss must be this low before answers to new rows are reliably right.
_SURE = 0.02
_SHRINKAGE = 0.08  # of the update, after such a step at the peak learning rate
_PEAK_LR = "peak rate"  # its key in the state, beside each layer's damping
_TOKENS_A_PROMPT = 32  # replayed tokens, beyond which a step gets one more prompt
_ANSWERS_WEIGHT = 0.8
_TURNS_A_BLOCK = 16  # replays whose text the starting model reads in one go
_DAMPING_COST = 1.4  # of a direction in every weight's gradient and step, in trained tokens
_TEXT_BESIDE_ANSWERS = 0.25  # of its tokens and weight: a chat job moves prose less than documents do


class AnchorSettings(MethodSettings):
    strength: float = Field(1.0, ge=0)
    share: float = Field(0.25, gt=0)  # replayed tokens per token of new data
    min_tokens: int = Field(192, ge=8)  # a step: with fewer, the KL's own noise does harm
    # Stored studies and checkpoints know a method by its written settings, and some lack these three, so
    # their defaults are not written.
    every: int = Field(1, ge=1, exclude_if=lambda steps: steps == 1)  # steps from one replay to the next
    prompts: int = Field(_USUAL_PROMPTS, ge=1, exclude_if=lambda count: count == _USUAL_PROMPTS)  # a step
    # Adam's first beta, unless a trainer has chosen its own.
    momentum: float = Field(_USUAL_MOMENTUM, ge=0, lt=1, exclude_if=lambda beta: beta == _USUAL_MOMENTUM)
    directions: int = Field(64, ge=0)  # damped in each layer; 0 leaves the KL alone
    trim: float = Field(_USUAL_TRIM, ge=0, lt=1)  # the share of learning that it may cost; 0 turns it off
    data: str | None = None  # the user's old text, in place of samples


def _first_rows(stage: Stage) -> list[Tokens]:
    steps = range(min(stage.steps, stage.steps_per_epoch or stage.steps))
    batches = map(stage.batches, steps)
    taught = map(chosen_rows, batches) if isinstance(stage.objective, DPO) else batches
    return list(islice((row for batch in taught for row in batch.examples()), _ROWS_SURVEYED))


def _survey(rows: list[Tokens], encoder: Encoder) -> tuple[list[Exchange], float, float]:
    """The prompts and answers, their share of the rows, and a row's mean trained tokens."""
    found, count = [one for row in rows if (one := exchange(row, encoder))], max(1, len(rows))
    return found, len(found) / count, sum(sum(row.trained) for row in rows) / count


def _own_share(rows: list[Tokens]) -> float:
    """Of the rows' tokens. A long start that all have, such as a system prompt, teaches nothing."""
    prompts = [row.prompt for row in rows]
    beyond = max(0, len(commonprefix(prompts)) - _USUAL_START) if rows[1:] else 0
    return 1 - beyond * len(rows) / max(1, sum(map(len, rows)))


class Anchor(UsesOldText):
    name = "anchor"
    Settings: ClassVar[type[AnchorSettings]] = AnchorSettings
    steerable = True
    shardable = True
    onloads_reference = True
    samples_conversations = False
    sweep = ({}, {"strength": 4.0}, {"strength": 0.25})
    zero_strength = {"strength": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.language and stage.reference
        assert isinstance(stage.objective, TokenObjective)
        self._reference, self._objective = stage.reference, stage.objective
        self._given, language = stage, stage.language
        paired = isinstance(stage.objective, DPO)
        if paired and self.settings.trim not in (0, _USUAL_TRIM):
            raise InputError(f"An update on preference pairs is not trimmed. Remove {self.name}'s trim.")
        self._trims = bool(self.settings.strength and self.settings.trim) and not paired
        self._start = line_start(model, stage.reference)
        self._damping: dict[str, Tensor] = {}
        self._damped, self._applied = model, self._damping
        self._every = min(self.settings.every, stage.steps) or 1
        self._replays = stage.steps // self._every
        rows = _first_rows(stage)
        self._job, self._answered, self._answer_tokens = _survey(rows, language.encoder)
        taught = _own_share(rows) * language.tokens_per_step
        tokens = max(self.settings.min_tokens, round(self.settings.share * taught))
        self._earlier = EarlierAnswers(stage, self._replays, tokens)
        self._stage = stage = self._earlier.rest()
        self._peak_lr = 0.0
        self._answers, self._text_weight, self._prompts = None, 1.0, 0
        if language.encoder.template and not language.encoder.labels:
            prompts = round(self.settings.prompts * max(1, tokens / (_USUAL_PROMPTS * _TOKENS_A_PROMPT)))
            if answers := BaseAnswers(stage, self._job, self._replays, prompts, self._earlier.exchanges):
                self._answers, self._prompts = answers, prompts
            else:
                progress.warn("The anchor holds this model to text alone: none of its prompts fits.")
        if self._answers and self._answered > 0.5 and not (self._earlier.documents or self.settings.data):
            self._text_weight = _TEXT_BESIDE_ANSWERS
        self._tokens = round(self._text_weight * tokens)
        half = self._replays * self._tokens // 2
        self._fitting = min(max(half, _FEWEST_TO_FIT_DAMPING), _MOST_TO_FIT_DAMPING)
        self._replay = self.old_text(replace(stage, steps=self._replays), self._tokens)
        self._block = lru_cache(maxsize=1)(self._text_block)
        self._trained_share = trained_share(model)
        return model

    def overhead(self) -> float:
        if not self.settings.strength:
            return 0.0
        replays, answers = self._replays, self._answers
        total = replays * (self._tokens + COST * self._prompts + (1 + FORWARD_COST) * self._earlier.tokens)
        if not was_computed(self._stage, self._run_key):
            total += replays * (FORWARD_COST * self._tokens + self._replay.overhead())
            total += answers.answering_cost if answers else 0
            total += FORWARD_COST * PASSES * self._fitting * bool(self.settings.directions)
        damping = _DAMPING_COST * self.settings.directions * self._trained_share
        return total / self._stage.steps + damping

    @property
    def _run_key(self) -> object:
        """What decides the run's samples and targets. It is in the cache once a run has computed them all."""
        encoder, json = self.language(self._stage).encoder, self._answers and self._answers.writes_json
        sizes = self._replays, self._tokens
        return [self._stage.seed, *sizes, self.settings.data, encoder.fingerprint(), json]

    def extra_rows(self, step: int) -> Batch | None:
        if not self.settings.strength or (step + 1) % self._every:
            return None
        block, place = divmod(self._turn(step), _TURNS_A_BLOCK)
        text = self._block(block)[place]
        batches = [
            text.with_weights(self._text_weight * text.weights),
            *self._earlier.batches(self._turn(step)),
        ]
        if answers := self._answers.drawn(self._turn(step)) if self._answers else []:
            batch = collate([one.row for one in answers])
            for row, one in enumerate(answers):
                batch.weights[row, : len(one.row) - 1] = torch.tensor(one.weights())
            batch = with_soft_targets(batch, torch.cat([one.soft_targets() for one in answers]))
            batches.append(batch.with_weights(_ANSWERS_WEIGHT / len(answers) * batch.weights))
        rows = joined(batches)
        return rows.with_weights(self._every * self.pressure * self.settings.strength * rows.weights)

    def _turn(self, step: int) -> int:
        # The steps after the last replay share its samples.
        return min(step // self._every, self._replays - 1)

    def _text_block(self, block: int) -> list[Batch]:
        turns = range(block * _TURNS_A_BLOCK, min((block + 1) * _TURNS_A_BLOCK, self._replays))
        return self._with_targets([self._replay.batch(turn) for turn in turns], self._stage)

    def _with_targets(self, crops: list[Batch], stage: Stage) -> list[Batch]:
        """With the soft targets of the stage's teacher, and weights that sum to 1 in each batch."""
        # The KL needs no next token, so a crop's last position counts too.
        crops = [self._objective.everywhere(batch) for batch in crops]
        every = joined(crops)
        key = ["targets", every.rows(), every.weights.count_nonzero(1).tolist()]
        tables = iter(from_teacher(stage, key, partial(predictions, stage, every)))
        return [
            with_soft_targets(batch, torch.cat([*islice(tables, len(batch))])).with_weights(
                batch.weights / batch.weights.sum()
            )
            for batch in crops
        ]

    def adjust_gradients(self, step: int, model: nn.Module, recompute: Callable[[], object]) -> None:
        if step == 0 and self.settings.strength and self.settings.directions:
            self._damping = self._fitted_damping(model)
            if damp_adapters(model, self._damping):
                recompute()
        # Damping resists as much as the KL does, so a budget with room to spare eases both.
        self._applied = relaxed(self._damping, min(1.0, self.pressure))
        damp(model, self._applied)
        self._damped = model  # a later method in the stack may have wrapped the one that was prepared

    def _fitted_damping(self, model: nn.Module) -> dict[str, Tensor]:
        tokens = self._fitting // (2 if self._answers else 1)
        drawn = [self._replay.batch(0, draw) for draw in range(math.ceil(tokens / self._tokens))]
        rows = [document(ids) for one in drawn for ids in one.rows()]
        rows += self._answers.first() if self._answers else []
        rows += self._earlier.first()
        # As one batch, they fill the micro-batches.
        batch, seed = collate(rows), keyed_seed(self._stage.seed, "damping")
        request = self.settings.directions, seed
        # The model has not moved yet, but it may have an adapter, or start from a repair's edit.
        sums = {name: float(whole(weight.detach().sum())) for name, weight in model.named_parameters()}
        fit = partial(fit_damping, model, self._objective, batch, *request)
        # The job's shared prefix affects the split, and is no part of the objective's own key.
        prefix = getattr(self._objective, "prefix_tokens", 0)
        return once(
            self._stage, ["damping", batch.rows(), request, sums, [*linear_layers(model)], prefix], fit
        )

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        self._stepping = ExitStack()
        self._stepping.enter_context(damped_step(self._damped, self._applied))
        for group in optimizer.param_groups if self.settings.strength else ():
            if (betas := group.get("betas")) and betas[0] == _ADAMS_MOMENTUM:
                group["betas"] = self.settings.momentum, *betas[1:]
                self._stepping.callback(group.update, betas=betas)

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        self._stepping.close()

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        """Shrink the update whenever the answers' loss is very low. That removes the damage of the first
        steps and the noise of later ones, and the task's gradient restores what it needs."""
        self._peak_lr = max(self._peak_lr, log.lr)
        wanted = self._trims and self._answered >= _FEW_ANSWERS
        if wanted and log.lr and log.tokens and log.loss * self._answer_tokens < _SURE:
            Interpolation(model, self._start).move_to(1 - _SHRINKAGE * log.lr / self._peak_lr)
        return False

    def end_stage(self, model: nn.Module) -> None:
        if self.settings.strength:
            once(self._stage, self._run_key, dict)
        # With a budget, its controller shortens the update.
        if not self._trims or self.budgeted:
            return
        if self._answered < _FEW_ANSWERS or self.settings.trim != _USUAL_TRIM:
            tolerance, drift = self.settings.trim, self._drift_left(model)
        elif choose_metric([after_reasoning(one.answer) for one in self._job]) == "exact":
            return  # a few tokens decide such an answer, and the loss hardly shows them
        else:
            tolerance = drift = 0.0  # shorten only where that lowers the answers' loss
        batches = [with_fixed_weights(one, self._stage, model) for one in least_learned_batches(self._stage)]
        share = trim(model, self._start, self._reference, self._objective, batches, tolerance, drift)
        progress.note(f"The new data needs {share:.0%} of the update; the rest is removed.")

    def _drift_left(self, model: nn.Module) -> float:
        """The KL on new crops of the last samples, times its weight in the loss, which is capped at 1."""
        weight = min(self.settings.strength, 1.0) / len(_DRAWS_FOR_DRIFT)
        crops = [self._replay.batch(self._replays - 1, draw) for draw in _DRAWS_FOR_DRIFT]
        # Against the starting model, even where the original teaches: trimming can undo only this update.
        return weight * total_loss(model, self._objective, self._with_targets(crops, self._given))

    def state(self) -> dict[str, Tensor]:
        return self._damping | {_PEAK_LR: torch.tensor(self._peak_lr, dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._damping = dict(state)
        self._peak_lr = float(self._damping.pop(_PEAK_LR, 0.0))
