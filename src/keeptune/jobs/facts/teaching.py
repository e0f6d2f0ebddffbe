"""Training an arm on documents, for both benchmarks. The rate is constant, so any epoch can be the last."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, field_validator, model_validator

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.digests import content_digest
from keeptune.inputs.examples import Batches, Examples
from keeptune.inputs.facts import Fact
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.rows import Text
from keeptune.inputs.updates import Updates
from keeptune.jobs.facts.opening import FactSettings, Learner
from keeptune.jobs.facts.oracle import Oracle
from keeptune.methods import check_stack
from keeptune.models import adapters
from keeptune.models.objectives import CausalLM
from keeptune.models.source import ModelLike, ModelSource
from keeptune.seeds import short_hash
from keeptune.setup import defaults
from keeptune.setup.checks import warn_of_rows
from keeptune.setup.settings import Config, configured
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Method, Stage, TextContext

# These say which arms there are, so they may change when a folder is extended.
OF_THE_ARMS = "method", "methods", "scorer", "lr", "lora", "lora_alpha", "choose_by"
PUBLISHED = {
    "batch_size": 64,
    "lr": [1e-4],
    "lora": 64,
    "lora_alpha": 16,
    "four_bit": True,
    "max_length": 512,
}


class TeachingSettings(FactSettings):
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
    def _rates(cls, value: Any) -> Any:
        rates = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(rate, int | float) and rate > 0 for rate in rates):
            raise ValueError("a rate is a number above zero")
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


@dataclass(frozen=True)
class Arm:
    name: str
    methods: list[Method]
    lora: int
    files: dict[str, Corpus]
    identity: Any

    def key(self, *more: object) -> str:
        return short_hash([self.identity, *more])


def open_taught(model: ModelLike, tokenizer: Any, settings: TeachingSettings) -> Learner:
    return Learner(
        ModelSource(model, settings.trust_remote_code, tokenizer, four_bit=settings.four_bit), settings
    )


def plan_arms(
    settings: TeachingSettings, config: Config, learner: Learner, warnings: progress.Warnings
) -> list[Arm]:
    # Trimming would change the last epoch alone.
    usual: dict[str, dict[str, Any]] = {
        "anchor": {"trim": 0.0},
        "train-attention": {"scorer": settings.scorer},
    }
    arms, options = [], ReadOptions(settings.columns, None, settings.encoding, strict=False)
    for stack in dict.fromkeys(settings.method):
        methods = [
            configured(kind, usual.get(name, {}) | settings.methods.get(name, {}), config)
            for name, kind in check_stack(stack.split("+"), {Oracle.name: Oracle}).items()
        ]
        readers = {role: Reader(path, options) for method in methods for role, path in method.files().items()}
        files = {role: Corpus(reader, learner.encoder) for role, reader in readers.items()}
        for corpus in files.values():
            warn_of_rows(corpus.skipped(), "cannot be used", corpus.name, warnings)
        lora = 0 if any("lora" in method.exempt for method in methods) else settings.lora
        identity = [
            [(one.name, one.settings.model_dump(mode="json"), one.fingerprints()) for one in methods],
            [reader.digest() for reader in readers.values()],
            lora,
            settings.lora_alpha,
        ]
        arms.append(Arm(stack, methods, lora, files, identity))
    return arms


def rates_of(arm: Arm, settings: TeachingSettings, learner: Learner) -> list[float]:
    return settings.lr or [defaults.learning_rate(learner.source, arm.lora)]


class Pupil:
    """A fresh copy of the learner, to be taught one arm's way, once or several times over."""

    def __init__(self, arm: Arm, lr: float, learner: Learner, settings: TeachingSettings) -> None:
        self._arm, self._lr, self._learner, self._settings = arm, lr, learner, settings
        whole = not (arm.lora or settings.four_bit)
        self.base, objective = learner.load(torch.float32 if whole else None)
        self.objective: CausalLM = objective
        self.model = adapters.trainable(self.base, arm.lora, settings.seed, alpha=settings.lora_alpha)

    def teach(
        self,
        documents: Reader,
        epochs: int,
        checkpoint: Path,
        facts: Sequence[Fact] = (),
        watch: Callable[[int], Method] | None = None,
        unread: Iterable[Fact] = (),
    ) -> float:
        """Return the seconds of training. `facts` are the documents', and `watch` takes an epoch's steps.

        No method replays the documents of the `unread` facts.
        """
        learner, settings = self._learner, self._settings
        examples = Examples(Corpus(documents, learner.encoder), learner.max_length)
        batches = Batches(examples, settings.batch_size, settings.seed)
        language = TextContext(
            learner.encoder,
            learner.max_length,
            learner.source.context_length,
            round(min(settings.batch_size, len(examples)) * examples.tokens / len(examples)),
            self._arm.files,
            measured=frozenset(content_digest(Text(fact.document)) for fact in unread),
            outdated=Updates.of(facts).subjects,
        )
        methods = [copy.copy(method) for method in self._arm.methods]
        steps = epochs * batches.steps_per_epoch
        stage = Stage(steps, settings.seed, self.objective, batches, self.base, language, methods)
        for method in methods:
            if isinstance(method, Oracle):
                method.facts = facts
            self.model = method.prepare(self.model, stage)
        stack = [*methods, watch(batches.steps_per_epoch)] if watch else methods
        checkpoint.parent.mkdir(exist_ok=True)
        optimisation = Optimisation(self._lr, warmup=0.0, decay="none")
        log = train(self.model, stage, stack, optimisation, checkpoint, settings.checkpoint_every)
        return sum(step.seconds for step in log)


def as_documents(texts: Sequence[str]) -> Reader:
    return Reader([{"text": text} for text in texts])


def named_files(folder: str | os.PathLike[str]) -> Mapping[str, Path]:
    """The files of a folder, by their names up to the first dot."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds the sets.")
    return {file.name.partition(".")[0]: file for file in sorted(path.iterdir())}
