"""The anchor on a model that has earlier stages: two teachers, each for what it knows best.

The jobs that earlier stages taught are held by the starting model, on their own rows. Everything else is held
by the original model where there is one: against the last stage alone, each stage would add its own drift.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from statistics import fmean

import torch
from torch import Tensor

from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Tokens
from keeptune.inputs.similarity import Exchange, exchange, mostly_answers
from keeptune.measure.answers import after_reasoning
from keeptune.measure.task_score import choose_metric
from keeptune.methods.anchor.teacher import from_teacher, predictions
from keeptune.models.losses import with_soft_targets
from keeptune.seeds import keyed_seed
from keeptune.train.method import Stage

_TURNS_A_BLOCK = 16  # whose rows the starting model reads in one go
_MOST_SHARES = 2  # each stage gets the anchor's tokens again, up to so many times in all
# The starting model passes on every mistake that it has picked up. So where a prompt has one right answer,
# that answer is this share of the target. Free text would be learned by heart.
_TAUGHT = 0.5


@dataclass(frozen=True)
class _Row:
    tokens: Tokens
    taught: float  # the share of its target that is the row's own answer


class EarlierAnswers:
    """The earlier stages' rows that have an answer. Their documents are replayed with the anchor's text,
    except a job's where the original teaches that text: it never saw them, and would take them back."""

    def __init__(self, stage: Stage, turns: int, tokens: int) -> None:
        assert stage.language
        self._stage, self._turns, language = stage, turns, stage.language
        self.exchanges: list[Exchange] = []
        self.documents: list[list[Tokens]] = []
        self._jobs: list[list[_Row]] = []
        shares = 0
        for number, rows in enumerate(language.earlier_rows):
            shuffled = random.Random(keyed_seed(stage.seed, "earlier", number)).sample(rows, len(rows))
            every = [(row, exchange(row, language.encoder)) for row in shuffled]
            current = [
                (row, found)
                for row, found in every
                if not (language.outdated and language.outdated.search(language.encoder.decode(row.ids)))
            ]
            answers = [found for _, found in current if found]
            # A stage that is half documents or more begins a new line, so the original has seen its own.
            whole = bool(stage.original) and mostly_answers([found for _, found in every])
            if documents := [row for row, found in current if not (found or whole)]:
                self.documents.append(documents)
            exact = choose_metric([after_reasoning(one.answer) for one in answers]) == "exact"
            job = [_Row(row, _TAUGHT * bool(exact and found)) for row, found in current if found or whole]
            if job:
                self._jobs.append(job)
                self.exchanges += answers
                shares += 1 + (len(job) > len(answers))  # or its documents would crowd out the answers
        self.tokens = min(shares, _MOST_SHARES) * tokens  # in a turn
        lengths = [fmean(len(row.tokens) for row in job) for job in self._jobs]
        self._per_turn = max(1, round(self.tokens / fmean(lengths))) if lengths else 0
        self._block = lru_cache(maxsize=1)(self._with_targets)

    def rest(self) -> Stage:
        """The stage without these rows, and with the original model as its teacher if it has one."""
        stage = self._stage
        assert stage.language
        language = replace(stage.language, earlier_rows=self.documents)
        if not stage.original:
            return replace(stage, language=language)
        language = replace(language, base_digest=stage.original.digest)
        return replace(stage, language=language, reference=stage.original.model)

    def first(self) -> list[Tokens]:
        return [row.tokens for row in self._drawn(0)]

    def batches(self, turn: int) -> list[Batch]:
        block, place = divmod(turn, _TURNS_A_BLOCK)
        return [self._block(block)[place]] if self._jobs else []

    def _drawn(self, turn: int) -> list[_Row]:
        """The jobs take turns, and each goes through all its rows before any comes again."""
        places = (divmod(turn * self._per_turn + at, len(self._jobs)) for at in range(self._per_turn))
        return [self._jobs[job][lap % len(self._jobs[job])] for lap, job in places]

    def _with_targets(self, block: int) -> list[Batch]:
        turns = range(block * _TURNS_A_BLOCK, min((block + 1) * _TURNS_A_BLOCK, self._turns))
        drawn = [*map(self._drawn, turns)]
        every = [row.tokens for rows in drawn for row in rows]
        key = ["earlier", [(row.ids, row.trained) for row in every]]
        tables = iter(from_teacher(self._stage, key, partial(predictions, self._stage, collate(every))))
        return [_weighted(rows, [next(tables) for _ in rows]) for rows in drawn]


def _weighted(rows: Sequence[_Row], tables: Sequence[Tensor]) -> Batch:
    """Only answers count, and all count alike, or a label would be lost among the tokens of longer ones."""
    batch, table = collate([row.tokens for row in rows]), torch.cat([*tables])
    own = (table[:, 0] == batch.at_targets(batch.targets)[:, None]).float()  # [positions, tokens + 1]
    own[:, -1] = 1 - own[:, :-1].sum(1)  # a token that the teacher does not list is among the rest
    shares = torch.tensor([row.taught for row in rows])[:, None].expand_as(batch.weights)
    table[:, 1].lerp_(own, batch.at_targets(shares)[:, None])
    weights = batch.weights / batch.weights.sum(1, keepdim=True) / len(rows)
    return with_soft_targets(batch, table).with_weights(weights)
