"""Driving methods through their hooks, from the events and steps of someone else's trainer."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.trainer_utils import get_last_checkpoint

from keeptune import progress
from keeptune.integrations.callback import ForgettingCallback
from keeptune.integrations.gradients import Gradients
from keeptune.integrations.rows import StepBatches
from keeptune.integrations.saved import Saved
from keeptune.integrations.starting_model import (
    adapter_names,
    assign,
    frozen_copy,
    rewound,
    trained_weights,
    wrapped,
    wrappers_of,
)
from keeptune.integrations.support import ProtectSettings, build_methods, build_settings, undrivable
from keeptune.setup.checks import method_corpus
from keeptune.setup.settings import CheckSettings, Config, with_anchor_data
from keeptune.setup.sources import open_other
from keeptune.train.gradients import row_losses
from keeptune.train.method import Stage, TextContext
from keeptune.train.stack import prepare_stage

_EVAL_PROBE = "eval_dataset"


class Protection(ForgettingCallback):
    """What `protect` returns."""

    _command = "protect"

    def __init__(
        self,
        trainer: Any,
        method: str | Sequence[str] | None,
        anchor_data: str | os.PathLike[str] | None,
        **measuring: Any,
    ) -> None:
        self._trainer, self._method, self._anchor_data = trainer, method, anchor_data
        super().__init__(**measuring)
        self._asked_for = build_methods(self._chosen, measuring["config"])
        self._files = {
            role: open_other(path, self._chosen)
            for one in self._asked_for
            for role, path in one.files().items()
        }
        self._reference: Any = None
        self._resume: Any = None
        self._micro_steps: list[Callable[[], Tensor]] = []

    def before_train(self, resume_from_checkpoint: Any) -> None:
        self._resume = resume_from_checkpoint
        # After an interruption the model has moved, and the reference of the first attempt still holds.
        if self._reference is None:
            self._reference = frozen_copy(self._trainer.model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # The trainer begins again after an interruption, or to try a smaller batch.
        self._methods = [type(method)(method.settings) for method in self._asked_for]
        self._micro_steps = []
        super().on_train_begin(args, state, control, **given)

    def micro_step(self, run: Callable[[], Tensor]) -> Tensor:
        """One of the trainer's forward and backward passes. The methods follow the last of each step."""
        loss = run()
        if self._tally is None:  # outside `train`, or after this callback was taken off the trainer
            return loss
        self._micro_steps.append(run)
        self._tally.trainer_loss = (self._tally.trainer_loss or 0.0) + loss.item()
        if self._trainer.accelerator.sync_gradients:
            self._tally.stop_listening()
            step = self._trainer.state.global_step
            self._tally.extra = self._add_losses(step)
            self._adjust_gradients(step)
            self._micro_steps = []
        return loss

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        super().on_pre_optimizer_step(args, state, control, optimizer=optimizer)
        self._rates = [group["lr"] for group in optimizer.param_groups]
        with self._aside("before step", state.global_step):
            for method in () if self._skipping else self._methods:
                method.before_step(state.global_step, optimizer.optimizer)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        if not self._skipping:
            self._model.zero_grad()
            with self._aside("after step", state.global_step):
                for method in self._methods:
                    method.after_step(state.global_step, optimizer.optimizer)
        # A method changes the rate for one step, and some schedules work from the last rate.
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate

    def _add_losses(self, step: int) -> dict[str, float]:
        extra: dict[str, float] = {}
        with self._aside("losses", step):
            for method in self._methods:
                rows = method.extra_rows(step)
                of_rows = row_losses(self._watch.objective, self._model, rows) if rows else ()
                for added in chain(of_rows, method.extra_losses(step, self._model)):
                    # This applies the scaler. Dividing for accumulation is the trainer's work, not its.
                    self._trainer.accelerator.backward(added)
                    extra[method.name] = extra.get(method.name, 0.0) + added.item()
        return extra

    def _adjust_gradients(self, step: int) -> None:
        gradients = Gradients(self._model, self._trainer.accelerator.scaler)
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
        with self._aside("gradients", step):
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
        stage = Stage(
            watch.steps,
            self._seed,
            watch.objective,
            batches,
            None,
            language,
            steps_per_epoch=batches.steps_per_epoch,
        )
        self._trained = list(trained_weights(model).values())
        with rewound(model, self._reference):
            prepared, _ = prepare_stage(model, stage, self._methods, self._reference)
            if prepared is not model or set(trained_weights(model).values()) != set(self._trained):
                raise undrivable("+".join(self._chosen.method), "it changes which weights are trained")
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
