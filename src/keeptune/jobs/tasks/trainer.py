"""Training a task model on its next task, and the settings that `tasks add` and `tasks run` share."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import shuffled
from keeptune.inputs.rows import Labelled
from keeptune.jobs.tasks.data import Task, score_of
from keeptune.jobs.tasks.methods import method_label
from keeptune.jobs.tasks.methods.base import TaskMethod, TaskStage
from keeptune.jobs.tasks.methods.rehearsal import Lamol, as_tokens, generate_rows
from keeptune.jobs.tasks.network import TaskModel, TaskObjective, concatenate, encode
from keeptune.jobs.tasks.records import Design, Mode, Score, TaskRecord, TasksResult
from keeptune.measure.probes import Item, Probe
from keeptune.measure.scoring import score
from keeptune.models import adapters
from keeptune.models.modes import seeded
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement, unsharded_placement
from keeptune.models.source import ModelSource
from keeptune.reporting.formats import count
from keeptune.seeds import keyed_seed
from keeptune.setup import defaults
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Stage, prepare_stage

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEARNING_RATES = {"adapter": 1e-3, "frozen": 2e-3, "full": 5e-5}
# Wider adapters without masks learn nothing at that learning rate, so theirs falls with the width's root.
_REFERENCE_WIDTH = 64
# An adapter's width over the encoder's: in the paper, and for a plain adapter within the encoder.
_PAPER_WIDTH, _PLAIN_WIDTH = 2000 / 768, 1 / 6
_LAMOL_LEARNING_RATE = 1e-4
_WARMUP = 0.1


class TaskSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    methods: dict[str, dict[str, Any]] = {}  # each method's own settings, by its name
    width: int | None = Field(None, ge=2)
    max_length: int | None = Field(None, ge=8)
    epochs: int = Field(5, ge=1)
    batch_size: int = Field(16, ge=1)
    lr: float | None = Field(None, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    warm_heads: bool = True
    seed: int = 0
    columns: dict[str, str] = {}
    encoding: str | None = None
    device: Literal["cpu", "cuda", "mps"] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    micro_batch_tokens: int | None = Field(None, ge=1)

    def require_used(self, chosen: Sequence[tuple[Any, Mode]]) -> None:
        """Refuse the settings that none of the chosen methods would read."""
        for name in self.methods.keys() - {method.name for method, _ in chosen}:
            raise InputError(
                f"[methods.{name}] is given, but {name} is not used. Remove it, or add --method {name}."
            )
        if self.width and all(mode == "full" for _, mode in chosen):
            which = "none of these methods has any" if chosen[1:] else f"{chosen[0][0].name}@full has none"
            raise InputError(f"width is the plug-ins', and {which}. Remove it.")


def default_learning_rate(design: Design) -> float:
    if design.encoder != "adapter" or design.masks:
        return LEARNING_RATES[design.encoder]
    return LEARNING_RATES["adapter"] * min(1, _REFERENCE_WIDTH / design.width) ** 0.5


def new_model(encoder: Any, method: TaskMethod, mode: Mode, settings: TaskSettings) -> TaskModel:
    design = method.design()
    # CTR stays as wide without its masks, or that ablation would change two things.
    ratio = _PAPER_WIDTH if "masks" in design or mode == "frozen" else _PLAIN_WIDTH
    width = settings.width or round(ratio * encoder.config.hidden_size)
    with seeded(keyed_seed(settings.seed, "plug-ins")):
        return TaskModel(encoder, Design(encoder=mode, width=width, **design))


class TaskTrainer:
    """A task model, with what its method remembers from one task to the next."""

    def __init__(
        self, model: TaskModel, tokenizer: Any, method: TaskMethod, max_length: int, settings: TaskSettings
    ) -> None:
        placement = unsharded_placement(settings.device, settings.precision)
        on_cpu = placement.device.type == "cpu"
        self.objective = TaskObjective(placement, settings.micro_batch_tokens or (512 if on_cpu else 8192))
        self.model = model.to(placement.device)
        if on_cpu and placement.precision == "bf16":
            model.body.encoder.set_attn_implementation("eager")  # the fused one is far slower there
        self.tokenizer, self.method, self.max_length, self._settings = tokenizer, method, max_length, settings
        self.lr = settings.lr or method.lr_scale * default_learning_rate(model.design)
        self.memory: dict[str, Tensor] = {}
        self.names: list[str] = []
        self.reliance = ""

    def learn(self, tasks: Sequence[Task]) -> TaskRecord:
        """Several tasks are trained on together. The record is the last one's, with no score."""
        model, settings, method = self.model, self._settings, copy.copy(self.method)
        seed, width = keyed_seed(settings.seed, *(task.name for task in tasks)), model.design.width
        parts = []
        with seeded(seed):
            for task in tasks:
                model.add_task(task.labels, settings.warm_heads and method.warm_head)
                parts.append(self._encode(task.train, len(model.heads) - 1))
            rows = concatenate(parts)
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
            _, stage = prepare_stage(model, stage, [method])
            method.start_head()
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
        return self.objective.eval_logits(self.model, self._encode(rows, self.names.index(name)))

    def score(self, task: Task) -> Score:
        predicted = self.logits(task.name, task.test).argmax(-1).tolist()
        return score_of([row.label for row in task.test], [task.labels[index] for index in predicted])

    def describe(self, encoder_name: str, tasks: list[TaskRecord], warnings: list[str]) -> TasksResult:
        return TasksResult(
            model=encoder_name,
            method=method_label(self.method, self.model.design.encoder),
            settings=self.method.settings.model_dump(mode="json"),
            max_length=self.max_length,
            design=self.model.design,
            reliance=self.reliance,
            tasks=tasks,
            warnings=warnings,
        )

    def _encode(self, rows: Sequence[Labelled], task: int) -> Batch:
        return encode(rows, self.model.labels[task], task, self.tokenizer, self.max_length)


class LamolTrainer:
    """LAMOL trains a language model, where the other methods have an encoder and heads."""

    reliance = ""

    def __init__(self, source: ModelSource, method: Lamol, max_length: int, settings: TaskSettings) -> None:
        placement = choose_placement(settings.device, settings.precision)
        base = source.load(placement, torch.float32, merge=True)
        tokens = settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
        self._objective = CausalLM(placement, tokens).fitted(base)
        self.model, self._encoder = adapters.trainable(base, 0, settings.seed), Encoder(source.tokenizer)
        self._source, self._method, self._max_length, self._settings = source, method, max_length, settings
        self._earlier: list[tuple[str, list[str], int]] = []  # each task's name, labels and longest row
        self.lr = settings.lr or _LAMOL_LEARNING_RATE

    def learn(self, tasks: Sequence[Task]) -> TaskRecord:
        (task,), settings, encoder = tasks, self._settings, self._encoder
        seed, context = keyed_seed(settings.seed, task.name), self._source.context_length
        rows = [as_tokens(task.name, row, encoder, self._max_length) for row in task.train]
        if (longest := max(map(len, rows))) > context:
            raise InputError(f"{self._source.name} cannot read {longest} tokens at once. Lower --max-length.")
        for name, labels, tokens in self._earlier:
            tries = round(self._method.settings.share * len(task.train) / len(self._earlier))
            room = min(tokens, context - len(encoder.bare(f"Task {name}:")) - 1)
            generated = generate_rows(self.model, self._objective, encoder, name, labels, tries, room, seed)
            progress.note(f"Generated {count(tries, 'row')} for {name}. Kept, as labelled: {len(generated)}.")
            rows += [as_tokens(name, row, encoder, self._max_length) for row in generated]
        per_epoch, chosen = shuffled(len(rows), settings.batch_size, seed)
        steps = settings.epochs * per_epoch
        stage = Stage(steps, seed, self._objective, lambda step: collate([rows[row] for row in chosen(step)]))
        model, stage = prepare_stage(self.model, stage, [self._method])
        log = train(model, stage, [self._method], Optimisation(self.lr, weight_decay=settings.weight_decay))
        self._earlier.append((task.name, task.labels, longest))
        seconds = sum(step.seconds for step in log)
        return TaskRecord(
            name=task.name, labels=task.labels, pairs=False, rows=len(rows), steps=len(log), seconds=seconds
        )

    def score(self, task: Task) -> Score:
        items = []
        for row in task.test:
            labelled = (replace(row, label=label) for label in task.labels)
            choices = [as_tokens(task.name, one, self._encoder, self._max_length) for one in labelled]
            items.append(Item(0, choices[:1], True, choices))
        scores = score(self.model, self._objective, [Probe(task.name, "learn", items)])[task.name]
        return score_of([row.label for row in task.test], [task.labels[one.chosen or 0] for one in scores])
