"""The exercises that turn documents into knowledge that a question can reach.

    loss = task loss + strength * (questions + completions + hold * decoys)

A model that only reads a fact ties it to the words before it. So it is also asked many different questions,
whose answer is the document's own statement (`questions.py`), and a base model may complete text that begins
with a name (`completions.py`). Decoys are the same rows about other names, and questions on other things.
There the model is held to the starting one, or every question would call up the documents' answers.

After each of the first two thirds of the run, the update loses what the exercises do not need
(`regression.py`). In the last third, when most has been learned, the anchor is stronger.

`keep` shortens the update at the end. Forgetting grows about with its square, and learning more slowly.
"""

import math
import random
from collections.abc import Iterable
from functools import lru_cache

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate, joined
from keeptune.inputs.encode import Tokens, document
from keeptune.jobs.facts.teach.completions import Completion, Completions
from keeptune.jobs.facts.teach.lesson import METHOD, NEW_TURNS, Lesson
from keeptune.jobs.facts.teach.questions import Questions
from keeptune.jobs.facts.teach.regression import regress
from keeptune.jobs.facts.teach.writing import Writer
from keeptune.methods.anchor import Anchor
from keeptune.methods.anchor.teacher import FORWARD_COST, predictions
from keeptune.methods.updates import Interpolation, line_start
from keeptune.models import tree
from keeptune.models.losses import with_soft_targets
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.runs.records import StepLog
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, MethodSettings, Stage

_USUAL_STEPS, _FEWEST_STEPS = 120, 40
_FEWEST_TOKENS, _MOST_TOKENS = 256, 1280  # of exercises in a step
_QUESTION_TOKENS, _COMPLETION_TOKENS = 38, 14  # roughly, with their decoys
_QUESTION_DECOY = 3  # its weight, in questions
_STEPS_A_BLOCK = 40  # whose targets are computed together, so that a passage is read once for many rows
_NEW_TOKENS, _OLD_TOKENS = 6000, 8000  # that a regression reads
_READING_COST = 0.65  # of such a token, in trained tokens


class RecallSettings(MethodSettings):
    # Where reading the documents has 1. That teaches few answers, and costs much on other prose.
    strength: float = Field(256.0, gt=0)
    questions: int = Field(24, ge=0)  # on each statement, over the run
    completions: int = Field(0, ge=0)  # for each passage
    written: int = Field(6, ge=0)  # the questions that a model writes on each statement
    writer: str | None = None  # if not the starting model
    hold: float = Field(1.0, ge=0)  # the decoys' weight
    regression: float = Field(0.5, ge=0)  # the weight of the held rows in it; 0 turns it off
    late: float = Field(4.0, ge=1)  # the factor on the anchor's strength in the last third
    keep: float = Field(1.0, gt=0, le=1)  # the share of the update that is left at the end


def anchor_among(methods: Iterable[Method]) -> Anchor | None:
    return next((one for one in methods if isinstance(one, Anchor) and one.settings.strength), None)


class Recall(Method):
    name = METHOD
    Settings = RecallSettings
    needs_reference = True
    trust_remote_code = False  # for the writer

    def _writer(self) -> ModelSource | None:
        return ModelSource(self.settings.writer, self.trust_remote_code) if self.settings.writer else None

    def fingerprints(self) -> dict[str, str]:
        return {"writer": writer.digest} if (writer := self._writer()) else {}

    def plan(self, lesson: Lesson, steps: int | None) -> int:
        """Return the steps. Their size follows from the lesson alone, so more of them are more practice."""
        asked, completed = self.settings.questions, self.settings.completions
        if not (asked or completed):
            raise InputError(
                "With no questions and no completions, recall has nothing to practise. Give some."
            )
        questions = asked * sum(lesson.turns(one) for one, _ in lesson.statements) / NEW_TURNS
        completions = completed * sum(lesson.turns(*one.statements) for one in lesson.passages) / NEW_TURNS
        tokens = _QUESTION_TOKENS * questions + _COMPLETION_TOKENS * completions
        size = min(max(tokens / _USUAL_STEPS, _FEWEST_TOKENS), _MOST_TOKENS)
        usual = max(_FEWEST_STEPS, round(tokens / size))
        self._lesson = lesson
        self._asked, self._completed = math.ceil(questions / usual), math.ceil(completions / usual)
        return steps or usual

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._stage, self._block = stage, lru_cache(maxsize=1)(self._with_targets)
        if self._asked:
            writer, count = Writer(stage, self._writer()), self._asked * stage.steps
            self._questions = Questions(self._lesson, stage, writer, self.settings.written, count)
        if self._completed:
            self._completions = Completions(self._lesson, stage)
        assert stage.reference
        self._start = line_start(model, stage.reference)
        self._anchor = anchor_among(stage.methods)
        thirds = {stage.steps // 3, 2 * stage.steps // 3} - {0}
        self._regressions = thirds if self._anchor and self.settings.regression else set()
        return model

    def choose_batch(self, step: int, batch: Batch) -> Batch:
        if self._anchor and step >= 2 * self._stage.steps // 3:
            self._anchor.pressure = self.settings.late
        return batch

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        new, old = self._latest_rows(log.step) if log.step in self._regressions else ([], [])
        if old:
            weight = self.settings.regression * tree.size(new) / tree.size(old)
            taught, held = (collate([*map(document, rows)]) for rows in (new, old))
            assert isinstance(self._stage.objective, TokenObjective)
            regress(model, self._stage.objective, self._start, taught, held, weight)
        return False

    def _latest_rows(self, steps: int) -> tuple[list[list[int]], list[list[int]]]:
        """Exercises, with a question on every statement, and the rows on which the model is held."""
        assert self._anchor
        new: list[list[int]] = []
        old: list[list[int]] = []
        first = steps
        while first and tree.size(new) < _NEW_TOKENS:
            first -= 1
            asked, wrong, completions, decoys = self._drawn(first)
            new += [row.ids for row in (*asked, *(one.row for one in completions))]
            old += [row.ids for row in (*wrong, *decoys) if first % 2 and self.settings.hold]
        if self._asked:
            draws = random.Random(keyed_seed(self._stage.seed, "regression", steps))
            new += [row.ids for row in self._questions.left_out(range(first, steps), self._asked, draws)]
        for step in reversed(range(steps)):
            if tree.size(old) >= _OLD_TOKENS:
                break
            old += held.rows() if (held := self._anchor.extra_rows(step)) else []
        return new, old

    def end_stage(self, model: nn.Module) -> None:
        Interpolation(model, self._start).move_to(self.settings.keep)

    def overhead(self) -> float:
        asked, wrong, completions, decoys = self._drawn(0)
        taught = [*wrong, *decoys, *(one.row for one in completions)]
        trained, read = (tree.size([row.ids for row in rows]) for rows in (asked + taught, taught))
        regressed = max(_NEW_TOKENS, _QUESTION_TOKENS * len(self._lesson.statements)) + _OLD_TOKENS
        regressions = len(self._regressions) * _READING_COST * regressed
        return trained + 2 * FORWARD_COST * read + regressions / self._stage.steps

    def extra_rows(self, step: int) -> Batch:
        block, place = divmod(step, _STEPS_A_BLOCK)
        return self._block(block)[place]

    def _drawn(self, step: int) -> tuple[list[Tokens], list[Tokens], list[Completion], list[Tokens]]:
        """Questions and their decoys, and completions and theirs."""
        draws = random.Random(keyed_seed(self._stage.seed, self.name, step))
        asked = self._questions.drawn(step, self._asked, draws) if self._asked else ([], [])
        completed = self._completions.drawn(step, self._completed, draws) if self._completed else ([], [])
        return *asked, *completed

    def _with_targets(self, block: int) -> list[Batch]:
        steps = [self._drawn(step) for step in range(block * _STEPS_A_BLOCK, (block + 1) * _STEPS_A_BLOCK)]
        steps = steps[: max(1, self._stage.steps - block * _STEPS_A_BLOCK)]
        every = [one for _, _, completions, _ in steps for one in completions]
        decoys = [row for _, wrong, _, decoys in steps for row in (*wrong, *decoys)]
        taught = iter(self._completions.targets(every) if every else ())
        held = iter(predictions(self._stage, collate(decoys)) if decoys else ())
        batches, hold = [], self.settings.hold
        for asked, wrong, completions, decoys in steps:
            wrong_weight = hold * _QUESTION_DECOY * len(wrong) / (len(asked) or 1)
            parts = [
                self._weighted(asked, 1),
                self._weighted(wrong, wrong_weight, [next(held) for _ in wrong]),
                self._weighted([one.row for one in completions], 1, [next(taught) for _ in completions]),
                self._weighted(decoys, hold, [next(held) for _ in decoys]),
            ]
            batches.append(joined([part for part in parts if part]))
        return batches

    def _weighted(
        self, rows: list[Tokens], weight: float, tables: list[Tensor] | None = None
    ) -> Batch | None:
        """Their mean loss counts `weight` times."""
        if not (rows and weight):
            return None
        batch = with_soft_targets(collate(rows), torch.cat(tables)) if tables else collate(rows)
        return batch.with_weights(self.settings.strength * weight / batch.weights.sum() * batch.weights)
