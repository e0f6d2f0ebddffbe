"""The method protocol: the places where a method may change a stage of training, and preparing a stage."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.optim import Optimizer

from keeptune import processes
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.models.objectives import Objective, Prediction
from keeptune.models.placement import Placement
from keeptune.models.sharding import shard
from keeptune.runs.records import StepLog

S = TypeVar("S", bound="Stage")
BATCH_HOOKS = "choose_batch", "weigh_targets", "scale_losses"  # they change the new data's rows or loss


@dataclass(frozen=True)
class TextContext:
    """What a stage on text adds to any stage."""

    encoder: Encoder
    max_length: int
    context_length: int  # the most that the model can read
    tokens_per_step: int  # on average
    files: dict[str, Corpus]  # those that methods asked for, by the role that they gave
    measured: frozenset[int] = frozenset()  # digests of the probes' rows, which nothing may train on
    earlier_rows: Sequence[Sequence[Tokens]] = ()  # that each earlier stage of this model was trained on
    outdated: re.Pattern[str] | None = None  # matches facts that are being updated, and so not replayed
    base_digest: str | None = None  # with it, what the starting model writes and predicts is cached
    window: int | None = None  # the length of replayed text, where a few long rows have raised `max_length`


@dataclass(frozen=True)
class Teacher:
    model: nn.Module  # frozen, and to be run only within `onloaded`
    digest: str  # as `TextContext.base_digest`


@dataclass(frozen=True)
class Stage:
    steps: int
    seed: int
    objective: Objective
    batches: Callable[[int], Batch]  # by step; also defined past the last one
    reference: nn.Module | None = None  # the frozen starting model, if a method needs it
    language: TextContext | None = None
    methods: Sequence["Method"] = ()  # the whole stack
    # The batch of given row ids, at a step. Where a stage offers it, `choose_batch` may leave a step empty.
    batch_of: Callable[[list[int], int], Batch] | None = None
    steps_per_epoch: int | None = None  # where the batches go through the rows in epochs
    original: Teacher | None = None  # the model before the earlier stages, where those only taught it jobs


class MethodSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Method:
    """Every hook does nothing until overridden. Steps count from 0. Stacked methods run in order.

    No hook is given the loop, so anything that trains a model can drive a method. Draw random
    numbers from `keyed_seed(stage.seed, name, step)`, and a resumed run needs no state for them.
    With several processes, each calls every hook with the same arguments, except the two that
    get a micro-batch: `scale_losses` and `observe_losses`.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    needs_reference: ClassVar[bool] = False
    onloads_reference: ClassVar[bool] = False  # it runs the reference only within `offload.onloaded`
    copies: int = 0  # of the trained weights, that it holds at its peak; for the memory plan
    lr_factor: ClassVar[float] = 1.0  # on the default learning rate of `tune`
    conflicts: ClassVar[frozenset[str]] = frozenset()  # the methods that it cannot stack with
    goes_first: ClassVar[bool] = False  # in a stack, whatever order was asked for
    merges: ClassVar[bool] = False  # it needs LoRA, and changes the weights under the adapter too
    takes_lora: ClassVar[bool] = True  # if not, a run never chooses LoRA by itself
    takes_pairs: ClassVar[bool] = True  # it can run beside DPO, unless it has one of the `BATCH_HOOKS`
    fixed_weights: ClassVar[bool] = False  # `weigh_targets` ignores the model, so evaluation can use it too
    steerable: ClassVar[bool] = False  # it multiplies its strength by `pressure`, which a budget sets
    shardable: ClassVar[bool] = False  # it works under FSDP, where each weight is a DTensor
    pressure: float = 1.0
    budgeted = False  # a budget steers it, and will shorten the update as far as it must
    sweep: ClassVar[tuple[dict[str, Any], ...]] = ()  # settings worth trying, the most promising first
    # For the contract suite: the settings of zero strength, and the clauses that cannot apply.
    zero_strength: ClassVar[dict[str, Any] | None] = None
    exempt: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, settings: Any = None) -> None:
        self.settings: Any = self.Settings() if settings is None else settings

    def files(self) -> dict[str, str]:
        """Data that it needs, by role. Each is checked and hashed with the run's other inputs."""
        return {}

    def fingerprints(self) -> dict[str, str]:
        """Hashes, by role, of whatever else it reads. A run is not resumed once one has changed."""
        return {}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        """Return the model to train. Runs before the optimiser exists, and before `load_state`."""
        return model

    def overhead(self) -> float:
        """For the time estimate, once prepared: what it adds to a step, in tokens of plain training."""
        return 0.0

    def choose_batch(self, step: int, batch: Batch) -> Batch:
        return batch

    def weigh_targets(self, step: int, model: nn.Module, batch: Batch) -> Tensor:
        """New weights for the whole batch. Their sum is the loss's denominator."""
        return batch.weights

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        """The losses of a micro-batch, for methods that need its outputs. The denominator stays."""
        return prediction.losses

    def observe_losses(self, step: int, batch: Batch, losses: Tensor) -> None:
        """A micro-batch's losses, unweighted and before the update. Methods' own rows have negative ids."""

    def extra_rows(self, step: int) -> Batch | None:
        """Rows whose Σ weight · loss is added, without dropout. They join the step's own pass if they can."""
        return None

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        """Scalars to add, once a step. Each is differentiated and freed before the next is asked for."""
        return iter(())

    def adjust_gradients(self, step: int, model: nn.Module, recompute: Callable[[], object]) -> None:
        """Before clipping. `recompute()` replaces the gradients by this step's at the present weights."""

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        """The schedule has set each group's learning rate, which may be changed for this step."""

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        """The weights have moved, and the gradients are gone."""

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        """After a step, with gradients off. Return True to end the stage."""
        return False

    def end_stage(self, model: nn.Module) -> None:
        """After the last step, before the model is saved."""

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for this method to resume exactly."""
        return {}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore what `state` returned."""


def require_shardable(methods: Sequence[Method]) -> None:
    for method in (method for method in methods if not method.shardable):
        raise InputError(
            f"{method.name} needs whole weights, so it cannot run under FSDP. Leave out --fsdp: the "
            "processes then each hold the whole model."
        )


def prepare_stage(
    model: Any, stage: S, methods: Sequence[Method], base: Any = None, placement: Placement | None = None
) -> tuple[Any, S]:
    """The model to train, and `stage` with its methods. It gets `base`, the frozen starting model, only
    if one of them needs that. With a `placement` that asks for FSDP, the model is sharded."""
    reference = base if any(method.needs_reference for method in methods) else stage.reference
    stage = replace(stage, methods=tuple(methods), reference=reference)
    # These change which weights are the model's own, and that is fixed once it is sharded.
    for method in (method for method in methods if method.merges):
        model = method.prepare(model, stage)
    if placement and placement.fsdp:
        require_shardable(methods)
        # Only the first process saves.
        shard(model, placement.device, placement.frozen_dtype, keep=not processes.index())
    for method in (method for method in methods if not method.merges):
        model = method.prepare(model, stage)
    return model, stage


def with_fixed_weights(batch: Batch, stage: Stage, model: nn.Module) -> Batch:
    """A run that learns only some tokens must be evaluated on those."""
    for method in (method for method in stage.methods if method.fixed_weights):
        batch = batch.with_weights(method.weigh_targets(stage.steps, model, batch))
    return batch
