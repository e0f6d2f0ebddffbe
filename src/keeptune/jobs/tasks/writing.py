"""LAMOL's student: a language model, where the others have an encoder and heads."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import shuffled
from keeptune.jobs.tasks.methods.lamol import Lamol, as_tokens, written_rows
from keeptune.jobs.tasks.records import Score, TaskRecord
from keeptune.jobs.tasks.rows import Task
from keeptune.jobs.tasks.settings import TaskSettings
from keeptune.jobs.tasks.transfer import score_of
from keeptune.measure.probes import Item, Probe
from keeptune.measure.scoring import score
from keeptune.models import adapters
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelSource
from keeptune.reporting import formats
from keeptune.seeds import keyed_seed
from keeptune.setup import defaults
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Stage

_RATE = 1e-4


class Writer:
    reliance = ""

    def __init__(self, source: ModelSource, method: Lamol, length: int, settings: TaskSettings) -> None:
        placement = choose_placement(settings.device, settings.precision)
        base = source.load(placement, torch.float32, merge=True)
        self._objective = CausalLM(
            placement, settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
        ).fitted(base)
        self._model, self._encoder = adapters.trainable(base, 0, settings.seed), Encoder(source.tokenizer)
        self._source, self._method, self._length, self._settings = source, method, length, settings
        self._earlier: list[tuple[str, list[str], int]] = []  # each task's name, labels and longest row
        self.lr = settings.lr or _RATE

    def learn(self, tasks: Sequence[Task]) -> TaskRecord:
        (task,), settings, encoder = tasks, self._settings, self._encoder
        seed = keyed_seed(settings.seed, task.name)
        rows = [as_tokens(task.name, row, encoder, self._length) for row in task.train]
        if (longest := max(map(len, rows))) > self._source.context_length:
            raise InputError(
                f"{self._source.name} cannot read a row of {longest} tokens. Lower --max-length."
            )
        for name, labels, tokens in self._earlier:
            tries = round(self._method.settings.share * len(task.train) / len(self._earlier))
            room = min(tokens, self._source.context_length - len(encoder.bare(f"Task {name}:")) - 1)
            written = written_rows(self._model, self._objective, encoder, name, labels, tries, room, seed)
            progress.note(
                f"It wrote {formats.count(tries, 'row')} for {name}. Kept, as labelled: {len(written)}."
            )
            rows += [as_tokens(name, row, encoder, self._length) for row in written]
        per_epoch, chosen = shuffled(len(rows), settings.batch_size, seed)
        stage = Stage(
            settings.epochs * per_epoch,
            seed,
            self._objective,
            lambda step: collate([rows[row] for row in chosen(step)]),
        )
        log = train(
            self._model, stage, [self._method], Optimisation(self.lr, weight_decay=settings.weight_decay)
        )
        self._earlier.append((task.name, task.labels, longest))
        seconds = sum(step.seconds for step in log)
        return TaskRecord(
            name=task.name, labels=task.labels, pairs=False, rows=len(rows), steps=len(log), seconds=seconds
        )

    def score(self, task: Task) -> Score:
        items = []
        for row in task.test:
            choices = [
                as_tokens(task.name, replace(row, label=one), self._encoder, self._length)
                for one in task.labels
            ]
            items.append(Item(0, choices[:1], True, choices))
        scores = score(self._model, self._objective, [Probe(task.name, "learn", items)])[task.name]
        return score_of([row.label for row in task.test], [task.labels[one.chosen or 0] for one in scores])
