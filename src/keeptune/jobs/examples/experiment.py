"""An experiment is a data set with its model and the way that it is trained, whatever the kind of data."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.nn import functional

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.inputs.examples import shuffled
from keeptune.jobs.examples.records import Kind, Outcome
from keeptune.models import files
from keeptune.models.modes import evaluating, seeded
from keeptune.models.objectives import Objective, Prediction, local_micro_batches
from keeptune.models.placement import Placement, unsharded_placement
from keeptune.reporting.formats import count
from keeptune.seeds import keyed_seed
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Method, Stage, prepare_stage

_ROWS_AT_ONCE = 256


class ExampleSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = None
    method: list[Literal["plain", "skip-unforgettable"]] = Field(["plain"], min_length=1, max_length=1)
    methods: dict[str, dict[str, Any]] = {}
    epochs: int | None = Field(None, ge=2)  # a row must be seen twice to be forgotten
    seeds: int = Field(1, ge=1)
    batch_size: int | None = Field(None, ge=2)
    lr: float | None = Field(None, gt=0)
    max_length: int | None = Field(None, ge=8)
    columns: dict[str, str] = {}
    encoding: str | None = None
    text: bool = True
    side: int | None = Field(None, ge=16)
    augment: bool | None = None
    permute: bool | None = None
    recipe: Literal["mnist", "cifar10"] | None = None
    device: Literal["cpu", "cuda", "mps"] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    checkpoint_every: int | None = Field(None, ge=1)

    def refuse(self, kind: str, *names: str) -> None:
        for name in (name for name in names if getattr(self, name)):
            raise InputError(f"The setting {name} does not apply to {kind}. Remove it.")


def model_digest(name: str) -> str:
    folder, content = Path(name).expanduser(), hashlib.sha256()
    location = str(folder) if folder.is_dir() else name
    for path in filter(None, [files.find(location, "config.json"), *files.weight_files(location, "model")]):
        with path.open("rb") as file:
            content.update(hashlib.file_digest(file, "sha256").digest())
    return content.hexdigest()


@dataclass(frozen=True)
class WholeBatch:
    """For a model that takes one tensor. A batch is never split, since batch norm would notice."""

    placement: Placement

    def split(self, batch: Batch) -> list[Batch]:
        return [batch.to(self.placement.device)]

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        with self.placement.autocast():
            output = model(*batch.inputs.values())
        return getattr(output, "logits", output).float()

    def predict(self, model: nn.Module, batch: Batch) -> Prediction:
        logits = self.logits(model, batch)
        return Prediction(functional.cross_entropy(logits, batch.targets, reduction="none"), logits)


class Experiment(ABC):
    """Rows are numbered from 0 over those that can be used. The test rows, if any, come after the others."""

    kind: Kind
    name: str
    digest: str
    model_name: str
    objective: Objective
    optimisation: Optimisation
    epochs: int
    batch_size: int
    positions: np.ndarray  # of each training row, among all rows of the user's data
    places: Sequence[str]  # the file or line of each
    tests: int = 0
    classes: Sequence[str] = ()
    targets: Tensor  # of a classifier: each row's class, or -1 for one that training lacks

    def __init__(self, settings: ExampleSettings) -> None:
        self.settings, self.placement = settings, unsharded_placement(settings.device, settings.precision)
        self.inputs: dict[str, str] = {}  # the hashes of the model and the test rows, where there are any
        self.newer_inputs: dict[str, str] = {}  # those that a ranking of release 0.1 lacks

    def __len__(self) -> int:
        return len(self.positions)

    @abstractmethod
    def new_model(self, checkpoint: Path | None = None) -> nn.Module: ...

    @abstractmethod
    def batch(self, samples: list[int], seed: int, step: int | None = None) -> Batch:
        """Its row ids are `samples`. Without a `step`, it is for evaluation."""

    @abstractmethod
    def preview(self, row: int) -> dict[str, str]:
        """The `text` or the `png` to show for it."""

    def samples_of(self, rows: np.ndarray) -> np.ndarray:
        """What batches are made of: rows, or the windows of long ones."""
        return rows

    @property
    def slots(self) -> int:
        """The size of the forgetting tracker: a slot for each row, or for each token that carries loss."""
        return len(self)

    def slots_of(self, part: Batch) -> Tensor:
        return part.row_ids

    def by_row(self, scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return scores

    def set_labels(self, train: Sequence[str], test: Sequence[str], warnings: progress.Warnings) -> None:
        self.classes = sorted(set(train), key=lambda one: (one.zfill(20) if one.isdecimal() else one, one))
        if len(self.classes) < 2:
            raise InputError(f"{self.name} has one class only, {train[0]!r}. Give rows of two or more.")
        index = {name: place for place, name in enumerate(self.classes)}
        self.targets, self.tests = torch.tensor([index.get(name, -1) for name in (*train, *test)]), len(test)
        if unknown := int((self.targets < 0).sum()):
            warnings.add(f"{self.name} lacks the label of {count(unknown, 'test row')}, counted as wrong.")

    def class_sizes(self, rows: np.ndarray) -> dict[str, int]:
        return {name: int((self.targets[rows] == index).sum()) for index, name in enumerate(self.classes)}

    def seeded_model(self, seed: int, checkpoint: Path | None = None) -> nn.Module:
        with seeded(keyed_seed(seed, "weights")):
            return self.new_model(checkpoint).to(self.placement.device)

    def train(
        self,
        model: nn.Module,
        rows: np.ndarray,
        seed: int,
        methods: Sequence[Method] = (),
        checkpoint: Path | None = None,
        epochs: int | None = None,
        turn: int = 0,
    ) -> Outcome:
        """Another `turn` gives other batches."""
        samples, own = self.samples_of(rows), keyed_seed(seed, "turn", turn)
        per_epoch, chosen = shuffled(len(samples), self.batch_size, own)

        def batch_of(ids: list[int], step: int) -> Batch:
            return self.batch(ids, seed, keyed_seed(own, step))

        stage = Stage(
            (epochs or self.epochs) * per_epoch,
            own,
            self.objective,
            lambda step: batch_of(samples[chosen(step)].tolist(), step),
            batch_of=batch_of,
            steps_per_epoch=per_epoch,
        )
        model, stage = prepare_stage(model, stage, methods)
        log = train(model, stage, methods, self.optimisation, checkpoint, self.settings.checkpoint_every)
        return Outcome(
            seed=seed,
            seconds=sum(step.seconds for step in log),
            trained=sum(step.tokens for step in log),
            test=self.measure(model, len(self) + np.arange(self.tests), seed) if self.tests else None,
        )

    def micro_batches(self, model: nn.Module, rows: np.ndarray, seed: int) -> Iterator[Batch]:
        """This process's share."""
        for samples in np.array_split(self.samples_of(rows), math.ceil(len(rows) / _ROWS_AT_ONCE)):
            yield from (
                part
                for part, _ in local_micro_batches(self.objective, model, self.batch(samples.tolist(), seed))
            )

    def predictions(self, model: nn.Module, rows: np.ndarray, seed: int) -> Tensor:
        found = torch.zeros_like(self.targets)
        with evaluating(model):
            for part in self.micro_batches(model, rows, seed):
                found[part.row_ids.cpu()] = self.objective.logits(model, part).argmax(-1).cpu()
        return processes.summed(found)[rows]

    def measure(self, model: nn.Module, rows: np.ndarray, seed: int) -> float:
        """The accuracy on those rows, or for a language model their loss."""
        return float((self.predictions(model, rows, seed) == self.targets[rows]).double().mean())
