"""`keeptune.protect`: the anchor, or another method, inside a trainer of transformers or TRL."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from itertools import chain, compress
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.integrations.callback import ForgettingCallback, build_settings, require_supported
from keeptune.integrations.rows import StepBatches
from keeptune.integrations.starting_model import (
    adapter_names,
    assign,
    frozen_copy,
    rewound,
    trained_weights,
    wrapped,
    wrappers_of,
)
from keeptune.integrations.storage import Saved, choose_folder
from keeptune.methods import batch_hooks, check_stack
from keeptune.methods.durable import Durable
from keeptune.setup.rows import method_corpus
from keeptune.setup.settings import CheckSettings, Config, Stack, configured, with_anchor_data
from keeptune.setup.sources import ProbeSources, PromptSource, open_other
from keeptune.train.gradients import extra_row_losses
from keeptune.train.method import Method, Stage, TextContext, prepare_stage

_EVAL_PROBE = "eval_dataset"


def protect(
    trainer: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    method: str | Sequence[str] | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    prompts: PromptSource = None,
    probe_tokens: int | None = None,
    budget: str | float | None = None,
    strict: bool | None = None,
    text: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> "Protection":
    """Make the next `trainer.train()` keep what the model knew, and report what it learned and lost.

    The arguments are those of `keeptune.tune`, but a budget only judges. Learning is measured on the
    trainer's eval_dataset unless `eval_learn` is given. After training, the trainer's model is the
    protected one, and the returned object has the `result` and the run's `folder`.
    """
    arguments = dict(locals())
    if not isinstance(trainer, Trainer):
        raise InputError(
            f"protect takes a Trainer, SFTTrainer or DPOTrainer, not a {type(trainer).__name__}. "
            "To fine-tune a model without one, call keeptune.tune."
        )
    if any(isinstance(callback, ForgettingCallback) for callback in trainer.callback_handler.callbacks):
        raise InputError(
            "This trainer is already protected, or has a ForgettingCallback. protect measures too, "
            "so call it once and add no callback."
        )
    _require_protectable(trainer)
    require_supported(trainer.args, trainer.model)
    choose_folder(out, trainer.args.output_dir)

    protection = Protection(**arguments)
    train, training_step = trainer.train, trainer.training_step

    # Callbacks come too late for two things: a checkpoint replaces the weights before the first
    # event, and the gradients are clipped before the one that precedes the optimiser's step.
    @wraps(train)
    def protected_train(resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        protection.before_train(resume_from_checkpoint)
        try:
            return train(resume_from_checkpoint, *others, **options)
        finally:
            protection.restore_optimizer()  # a step may have been interrupted

    @wraps(training_step)
    def protected_step(*given: Any, **options: Any) -> Any:
        return protection.micro_step(partial(training_step, *given, **options))

    trainer.train, trainer.training_step = protected_train, protected_step
    trainer.add_callback(protection)
    return protection


class ProtectSettings(CheckSettings):
    method: Stack = Field(["anchor"], min_length=1)
    methods: dict[str, dict[str, Any]] = {}  # each method's own settings, by its name


class Protection(ForgettingCallback):
    """What `protect` returns. It calls the methods' hooks from the trainer's events and steps."""

    _command = "protect"

    def __init__(self, trainer: Any, method: Any, anchor_data: Any, **measuring: Any) -> None:
        self._trainer, self._method, self._anchor_data = trainer, method, anchor_data
        super().__init__(**measuring)
        self._asked_for = _build_methods(self._chosen, measuring["config"])
        self._files = {
            role: open_other(path, self._chosen)
            for one in self._asked_for
            for role, path in one.files().items()
        }
        self._reference: Any = None
        self._resume: Any = None
        self._usual: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._micro_steps: list[Callable[[], Tensor]] = []

    def before_train(self, resume_from_checkpoint: Any) -> None:
        self._resume = resume_from_checkpoint
        # After an interruption the model has moved, and the reference of the first attempt still holds.
        if self._reference is None:
            # Each process drew its own adapter, and DDP is about to replace them all by the first one's.
            for weight in (
                trained_weights(self._trainer.model).values() if self._trainer.args.world_size > 1 else ()
            ):
                torch.distributed.broadcast(weight.data, 0)
            self._reference = frozen_copy(self._trainer.model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # The trainer begins again after an interruption, or to try a smaller batch.
        self._methods = [type(method)(method.settings) for method in self._asked_for]
        self._micro_steps = []
        super().on_train_begin(args, state, control, **given)

    def micro_step(self, run: Callable[[], Tensor]) -> Tensor:
        """One of the trainer's forward and backward passes. The methods follow the last of each step."""
        loss = run()
        if self._recorder is None:  # outside `train`, or after this callback was taken off the trainer
            return loss
        self._micro_steps.append(run)
        self._recorder.trainer_loss = (self._recorder.trainer_loss or 0.0) + loss.item()
        if self._trainer.accelerator.sync_gradients:
            self._recorder.stop_listening()
            step = self._trainer.state.global_step
            self._recorder.extra = self._add_losses(step)
            self._adjust_gradients(step)
            self._micro_steps = []
        return loss

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        super().on_pre_optimizer_step(args, state, control, optimizer=optimizer)
        self._usual = [(group, dict(group)) for group in optimizer.param_groups]
        with self._isolated("before step", state.global_step):
            for method in () if self._skipping else self._methods:
                method.before_step(state.global_step, optimizer.optimizer)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        if not self._skipping:
            self._model.zero_grad()
            with self._isolated("after step", state.global_step):
                for method in self._methods:
                    method.after_step(state.global_step, optimizer.optimizer)
        self.restore_optimizer()

    def restore_optimizer(self) -> None:
        """Methods change these for one step, and some schedules work from the last learning rate."""
        while self._usual:
            group, usual = self._usual.pop()
            group.update({name: usual[name] for name in ("lr", "betas") if name in usual})

    def _add_losses(self, step: int) -> dict[str, float]:
        own: list[tuple[str, float]] = []
        extra: dict[str, float] = Counter()  # type: ignore[assignment]
        with self._isolated("losses", step):
            for method in self._methods:
                rows = method.extra_rows(step)
                of_rows = extra_row_losses(self._watch.objective, self._model, rows) if rows else ()
                for added in chain(of_rows, method.extra_losses(step, self._model)):
                    # This applies the scaler. Dividing for accumulation is the trainer's work, not its.
                    self._trainer.accelerator.backward(added)
                    own.append((method.name, added.item()))
            for name, value in processes.pooled(own):
                extra[name] += value / processes.count()
            if extra and processes.count() > 1:
                _average_gradients(self._trained)
        return dict(extra)

    def _adjust_gradients(self, step: int) -> None:
        gradients = _TrainerGradients(self._model, self._trainer.accelerator.scaler)
        wrappers = wrappers_of(self._model)

        def recompute() -> None:
            self._model.zero_grad()
            gradients.to_trainers()
            with wrapped(self._model, wrappers):
                for run in self._micro_steps:
                    run()
            self._add_losses(step)
            gradients.to_plain()

        gradients.to_plain()
        with self._isolated("gradients", step):
            for method in self._methods:
                method.adjust_gradients(step, self._model, recompute)
        gradients.to_trainers()
        self._skipping = gradients.overflowed

    def _settings(self, config: Config, arguments: dict[str, Any]) -> CheckSettings:
        settings = build_settings(ProtectSettings, config, arguments | {"method": self._method})
        if self._anchor_data is not None:
            tables = with_anchor_data(settings.methods, settings.method, self._anchor_data)
            settings = settings.model_copy(update={"methods": tables})
        self._chosen = settings
        return settings

    def _resumed_from(self, args: Any, state: Any) -> Path:
        return Path(get_last_checkpoint(args.output_dir) if self._resume is True else self._resume)

    def _eval_loaders(self) -> dict[str, Any]:
        trainer = self._trainer
        if trainer.eval_dataset is None or any(file.role == "learn" for file in self._request.files):
            return {}
        if isinstance(trainer.eval_dataset, Mapping):
            return {name: trainer.get_eval_dataloader(name) for name in trainer.eval_dataset}
        return {_EVAL_PROBE: trainer.get_eval_dataloader()}

    def _identity(self, stored: Saved | None) -> dict[str, str]:
        digests = {role: reader.digest() for role, reader in self._files.items()}
        digests |= {
            role: digest
            for method in self._methods
            for role, digest in method.fingerprints().items()
            if not stored or role in stored.notes.identity  # release 0.1 took none
        }
        return super()._identity(stored) | digests

    def _starting_model(self) -> Any:
        return self._reference

    def _starting_adapter(self) -> dict[str, Tensor]:
        return {name: self._reference.get_parameter(name) for name in adapter_names(self._model)}

    def _prepare(self, stored: Saved | None, loader: Any) -> None:
        watch, model = self._watch, self._model
        for method in self._methods if watch.rows.paired else ():
            if not method.takes_pairs or isinstance(method, Durable):  # it needs the trainer's loss again
                raise InputError(f"The method {method.name} cannot run inside DPOTrainer. Choose another.")
        if stored:
            assign(self._reference, stored.starting_adapter)
        files = {
            role: method_corpus(reader, watch.encoder, watch.source, watch.warnings)
            for role, reader in self._files.items()
        }
        context = watch.source.context_length
        longest = self._chosen.max_length or min(watch.rows.longest, context)
        measured = frozenset().union(*(probe.digests for probe in watch.probes))
        language = TextContext(watch.encoder, longest, context, watch.tokens_per_step, files, measured)
        batches = StepBatches(watch.rows, loader, watch.args)
        stage = Stage(watch.steps, self._seed, watch.objective, batches, self._reference, language)
        stage = replace(stage, steps_per_epoch=batches.steps_per_epoch)
        self._trained = list(trained_weights(model).values())
        with rewound(model, self._reference):
            prepared, _ = prepare_stage(model, stage, self._methods, self._reference)
            if prepared is not model or set(trained_weights(model).values()) != set(self._trained):
                raise _unsupported("+".join(self._chosen.method), "it changes which weights are trained")
        progress.note(
            f"keeptune: method {' + '.join(self._chosen.method)}; the report goes to {self._folder.path}."
        )

    def _end_stage(self) -> None:
        for weight in self._trained:
            weight.requires_grad_(True)  # PEFT freezes an adapter when the trainer loads the best one
        for method in self._methods:
            method.end_stage(self._model)
        # Only their names are needed from here on, and they hold the starting model's memory.
        self._methods, self._reference = self._asked_for, None


def _require_protectable(trainer: Any) -> None:
    """What protecting needs besides: a fixed starting model, and a step that is not taken early."""
    if trainer.model_init is not None:
        raise InputError(
            "With model_init the trainer builds another model for each run, and keeptune cannot follow it. "
            "Give the trainer model=."
        )
    if trainer.args.ddp_static_graph:
        raise InputError("The protection adds passes that a static graph lacks. Remove ddp_static_graph.")
    optimizer = trainer.args.optim.value
    if optimizer.endswith(("lomo", "layerwise")):
        raise InputError(
            f"The optimiser {optimizer} steps during the backward pass, before the protection is added. "
            "Choose another optim."
        )


def _build_methods(settings: ProtectSettings, config: Config) -> list[Method]:
    for name in settings.methods.keys() - set(settings.method):
        given = "anchor_data or [methods.anchor]" if name == "anchor" else f"[methods.{name}]"
        raise InputError(f"{given} is given, but this run does not use {name}. Add it to method=.")
    kinds = check_stack(settings.method)
    for name, kind in kinds.items():
        if kind.merges:
            raise _unsupported(
                name, "it changes the weights under the adapter, which the trainer does not save"
            )
        for hook in batch_hooks(kind):  # the trainer keeps its batches to itself
            raise _unsupported(name, f"it changes the batches or their loss ({hook})")
    return [configured(kind, settings.methods.get(name), config) for name, kind in kinds.items()]


def _unsupported(name: str, reason: str) -> InputError:
    return InputError(
        f"The method {name} cannot run inside another trainer: {reason}. "
        f"Use keeptune.tune(..., method={name!r}), or choose another method."
    )


def _average_gradients(weights: list[nn.Parameter]) -> None:
    """DDP has averaged the trainer's part, which so stays as it is. It knows nothing of the methods' part."""
    reached = processes.summed(torch.tensor([int(weight.grad is not None) for weight in weights]))
    for weight in compress(weights, reached.tolist()):
        own = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad = processes.summed(own).div_(processes.count())


class _TrainerGradients:
    """Shows methods the gradients as keeptune's own loop has them: unscaled, and in fp32.

    The scaler allows one unscaling a step, and the trainer's clipping needs that. So the scale is
    taken out by hand and put back, which is exact: it is a power of two.
    """

    def __init__(self, model: nn.Module, scaler: Any) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._scaler = scaler
        self._scale = scaler.get_scale() if scaler else 1.0
        self.overflowed = False  # the scaler is going to skip this step

    def to_plain(self) -> None:
        for weight in self._present():
            if torch.finfo(weight.dtype).bits < 32:
                weight.grad_dtype = None  # lets a gradient be wider than its weight
                weight.grad = weight.grad.float()
        if not self._scaler:
            return
        gradients = [weight.grad for weight in self._present()]
        self.overflowed |= not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite()
        for gradient in gradients:
            # A method may do its setting up in this step, so it is still called, but with nothing
            # that could poison its state.
            gradient.zero_() if self.overflowed else gradient.div_(self._scale)

    def to_trainers(self) -> None:
        for weight in self._present():
            if self._scaler:
                weight.grad.fill_(math.inf) if self.overflowed else weight.grad.mul_(self._scale)
            weight.grad = weight.grad.to(weight.dtype)
        for weight in self._weights:
            if weight.grad_dtype is None:
                weight.grad_dtype = weight.dtype

    def _present(self) -> list[Any]:
        return [weight for weight in self._weights if weight.grad is not None]
