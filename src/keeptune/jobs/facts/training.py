"""Training each method of a comparison on documents, for both benchmarks."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn

from keeptune import progress
from keeptune.inputs.batch import Batch
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.examples import Batches, Examples
from keeptune.inputs.facts import Fact, Updates
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Text, content_digest
from keeptune.inputs.spans import located
from keeptune.jobs.facts.inputs import BaseLM, FactSettings
from keeptune.methods import check_stack
from keeptune.methods.train_attention import by_document
from keeptune.models import adapters
from keeptune.seeds import short_hash
from keeptune.setup import defaults
from keeptune.setup.rows import method_corpus
from keeptune.setup.settings import Config, configured
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Method, Stage, TextContext, prepare_stage

# These say which arms there are, so they may change when a folder is extended.
ARM_SETTINGS = "method", "methods", "scorer", "lr", "lora", "lora_alpha", "choose_by"
PUBLISHED = {"batch_size": 64, "lr": 1e-4, "lora": 64, "lora_alpha": 16, "four_bit": True, "max_length": 512}


class TrainingSettings(FactSettings):
    method: list[str] = Field(["plain"], min_length=1)  # an arm each; "+" stacks
    methods: dict[str, dict[str, Any]] = {}
    scorer: str | None = None
    lr: list[float] = []
    lora: int = Field(16, ge=0)
    lora_alpha: float | None = Field(None, gt=0)
    four_bit: bool = False
    batch_size: int = Field(8, ge=1)
    limit: int | None = Field(None, ge=1)  # facts in each set
    checkpoint_every: int | None = Field(None, ge=1)

    @field_validator("lr", mode="before")
    @classmethod
    def _learning_rates(cls, value: Any) -> Any:
        rates = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(rate, int | float) and rate > 0 for rate in rates):
            raise ValueError("a learning rate is a number above zero")
        return list(dict.fromkeys(rates))

    @field_validator("scorer", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        used = {name for stack in self.method for name in stack.split("+")}
        for name in {*self.methods, *(["train-attention"] if self.scorer else [])} - used:
            raise ValueError(f"settings for {name} are given, but no arm uses it; add --method {name}")
        if not self.lora and (self.four_bit or self.lora_alpha):
            raise ValueError("--4bit and lora_alpha need LoRA, which --lora 0 turns off")
        return self

    def reported(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"epochs", "batch_size", "seed", "four_bit"})


class Oracle(Method):
    """LAMA-CKL's oracle trains on the answer's tokens alone. It needs each answer, so `tune` lacks it."""

    name = "oracle"
    fixed_weights = True
    conflicts = frozenset({"flow", "train-attention"})
    facts: Sequence[Fact] = ()  # by row id

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.language
        self._encoder = stage.language.encoder
        return model

    def weigh_targets(self, step: int, model: nn.Module, batch: Batch) -> Tensor:
        return by_document(batch, self._weigh)

    def _weigh(self, row: int, ids: list[int]) -> Tensor:
        text, spans = located(ids, self._encoder)
        first, last = self.facts[row].span_in(text) or (0, 0)
        return torch.tensor([float(start < last and end > first) for start, end in spans])


@dataclass(frozen=True)
class ArmPlan:
    """One stack of methods in a comparison."""

    name: str
    methods: list[Method]
    lora: int
    learning_rates: list[float]
    files: dict[str, Corpus]
    identity: Any  # all that its result depends on, beyond the run's own settings and inputs

    def key(self, *more: object) -> str:
        return short_hash([self.identity, *more])


def plan_arms(
    settings: TrainingSettings, config: Config, lm: BaseLM, warnings: progress.Warnings
) -> list[ArmPlan]:
    presets: dict[str, dict[str, Any]] = {
        "anchor": {"trim": 0.0},  # trimming would change the last epoch alone
        "train-attention": {"scorer": settings.scorer},
    }
    arms = []
    for stack in dict.fromkeys(settings.method):
        methods = [
            configured(kind, presets.get(name, {}) | settings.methods.get(name, {}), config)
            for name, kind in check_stack(stack.split("+"), {Oracle.name: Oracle}).items()
        ]
        readers = {role: settings.reader(path) for one in methods for role, path in one.files().items()}
        files = {role: method_corpus(one, lm.encoder, lm.source, warnings) for role, one in readers.items()}
        lora = 0 if not all(method.takes_lora for method in methods) else settings.lora
        identity = [
            [(one.name, one.settings.model_dump(mode="json"), one.fingerprints()) for one in methods],
            [reader.digest() for reader in readers.values()],
            lora,
            settings.lora_alpha,
        ]
        learning_rates = settings.lr or [defaults.learning_rate(lm.source, lora)]
        arms.append(ArmPlan(stack, methods, lora, learning_rates, files, identity))
    return arms


class ArmTrainer:
    """A fresh copy of the model, which one arm trains on one set of documents or on several in turn."""

    def __init__(
        self, arm: ArmPlan, lr: float, lm: BaseLM, settings: TrainingSettings, checkpoint: Path | None = None
    ) -> None:
        self._arm, self._lr, self._lm, self._settings = arm, lr, lm, settings
        self.base, self.objective = lm.load(None if arm.lora or settings.four_bit else torch.float32)
        self.model = adapters.trainable(
            self.base, arm.lora, settings.seed, alpha=settings.lora_alpha, checkpoint=checkpoint
        )

    def train(
        self,
        documents: Reader,
        epochs: int,
        checkpoint: Path,
        facts: Sequence[Fact] = (),
        controls: Iterable[Fact] = (),
        observers: Sequence[Method] = (),
    ) -> float:
        """Return the seconds of training. `facts` are the documents'; no method replays the `controls`."""
        lm, settings = self._lm, self._settings
        examples = Examples(Corpus(documents, lm.encoder), lm.max_length)
        batches = Batches(examples, settings.batch_size, settings.seed)
        language = TextContext(
            lm.encoder,
            lm.max_length,
            lm.source.context_length,
            round(min(settings.batch_size, len(examples)) * examples.tokens / len(examples)),
            self._arm.files,
            measured=frozenset(content_digest(Text(fact.document)) for fact in controls),
            outdated=Updates.of(facts).subjects,
        )
        methods = [*map(copy.copy, self._arm.methods), *observers]
        for method in methods:
            if isinstance(method, Oracle):
                method.facts = facts
        steps = epochs * batches.steps_per_epoch
        stage = Stage(steps, settings.seed, self.objective, batches, language=language)
        self.model, stage = prepare_stage(self.model, stage, methods, self.base)
        # The learning rate is constant, so that any epoch can be taken for the last.
        optimisation = Optimisation(self._lr, warmup=0.0, decay="none")
        log = train(self.model, stage, methods, optimisation, checkpoint, settings.checkpoint_every)
        return sum(step.seconds for step in log)
