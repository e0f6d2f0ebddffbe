"""Teaching a task model its next task."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.inputs.examples import shuffled
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.methods.base import TaskMethod, TaskStage
from keeptune.jobs.tasks.methods.likeness import head_helps
from keeptune.jobs.tasks.models.encoders import longest_row
from keeptune.jobs.tasks.models.network import TaskModel
from keeptune.jobs.tasks.models.objective import TaskObjective, encode, joined
from keeptune.jobs.tasks.records import Design, Mode, Score, TaskRecord
from keeptune.jobs.tasks.rows import Task
from keeptune.jobs.tasks.settings import DEFAULT_LENGTH, TaskSettings
from keeptune.jobs.tasks.transfer import score_of
from keeptune.models.modes import seeded
from keeptune.models.placement import unsharded_placement
from keeptune.seeds import keyed_seed
from keeptune.train.loop import Optimisation, train

RATES = {"adapter": 1e-3, "frozen": 2e-3, "full": 5e-5}
_WIDTH_OF_THE_RATE = 64  # wider adapters without masks learn nothing at it, so theirs falls with the root
# Per unit of the encoder's width: the paper's, and those of a plain adapter within the encoder.
_PAPERS_UNITS, _PLAIN_UNITS = 2000 / 768, 1 / 6
_WARMUP = 0.1


def usual_rate(design: Design) -> float:
    if design.encoder != "adapter" or design.masks:
        return RATES[design.encoder]
    return RATES["adapter"] * min(1, _WIDTH_OF_THE_RATE / design.width) ** 0.5


def new_model(encoder: Any, method: TaskMethod, mode: Mode, settings: TaskSettings) -> TaskModel:
    own = method.design()
    # CTR stays as wide without its masks, or that ablation would change two things.
    units = _PAPERS_UNITS if "masks" in own or mode == "frozen" else _PLAIN_UNITS
    width = settings.width or round(units * encoder.config.hidden_size)
    with seeded(keyed_seed(settings.seed, "plug-ins")):
        return TaskModel(encoder, Design(encoder=mode, width=width, **own))


def row_length(asked: int | None, encoder: Any, tokenizer: Any) -> int:
    longest = longest_row(encoder, tokenizer)
    if asked and asked > longest:
        raise InputError(f"The encoder reads at most {longest} tokens. Lower --max-length.")
    return asked or min(DEFAULT_LENGTH, longest)


def objective_of(settings: TaskSettings) -> TaskObjective:
    placement = unsharded_placement(settings.device, settings.precision)
    return TaskObjective(
        placement, settings.micro_batch_tokens or (512 if placement.device.type == "cpu" else 8192)
    )


class Student:
    """A task model with what its method remembers."""

    def __init__(
        self, model: TaskModel, tokenizer: Any, method: TaskMethod, length: int, settings: TaskSettings
    ) -> None:
        self.objective = objective_of(settings)
        placement = self.objective.placement
        self.model = model.to(placement.device)
        if (placement.device.type, placement.precision) == ("cpu", "bf16"):
            model.body.encoder.set_attn_implementation("eager")  # the fused one is far slower there
        self._tokenizer, self._method, self._length, self._settings = tokenizer, method, length, settings
        self.lr = settings.lr or usual_rate(model.design)
        self.memory: dict[str, Tensor] = {}
        self.names: list[str] = []
        self.reliance = ""

    def learn(self, tasks: Sequence[Task]) -> TaskRecord:
        """Several tasks are trained on together. The record is the last one's, with no score."""
        model, settings, method = self.model, self._settings, copy.copy(self._method)
        seed, width = keyed_seed(settings.seed, *(task.name for task in tasks)), model.design.width
        parts = []
        with seeded(seed):
            for task in tasks:
                model.add_task(task.labels, settings.warm_heads and method.warm_head)
                parts.append(self._encode(task.train, len(model.heads) - 1))
            rows = joined(parts)
            per_epoch, chosen = shuffled(len(rows), settings.batch_size, seed)
            stage = TaskStage(
                settings.epochs * per_epoch,
                seed,
                batches=lambda step: rows.select(chosen(step)),
                objective=self.objective,
                task=len(model.heads) - 1,
                rows=rows,
                steps_per_epoch=per_epoch,
            )
            method.load_state(self.memory)
            method.prepare(model, stage)
            if model.heads[-1].weight.any() and not head_helps(model, stage):
                for weight in model.heads[-1].parameters():
                    weight.data.zero_()
        # One norm for all would let the masks' gradients, which vary a thousandfold, scale the others.
        clip = 0.0 if model.design.masks else 1.0
        log = train(model, stage, [method], Optimisation(self.lr, _WARMUP, settings.weight_decay, clip))
        record = TaskRecord(
            name=tasks[-1].name,
            labels=tasks[-1].labels,
            pairs=any(row.pair for row in tasks[-1].train),
            rows=len(tasks[-1].train),
            steps=len(log),
            seconds=sum(step.seconds for step in log),
            draws_on=dict(zip(self.names, method.draws_on(), strict=False)),
            free=model.free(),
            grew=model.design.width > width,
        )
        self.memory, self.reliance = method.state(), method.reliance
        self.names += [task.name for task in tasks]
        return record

    def logits(self, name: str, rows: Sequence[Labelled]) -> Tensor:
        return self.objective.answers(self.model, self._encode(rows, self.names.index(name)))

    def score(self, task: Task) -> Score:
        guesses = self.logits(task.name, task.test).argmax(-1).tolist()
        return score_of([row.label for row in task.test], [task.labels[guess] for guess in guesses])

    def _encode(self, rows: Sequence[Labelled], task: int) -> Batch:
        return encode(rows, self.model.labels[task], task, self._tokenizer, self._length)
