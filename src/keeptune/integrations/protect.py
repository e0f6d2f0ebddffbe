"""`keeptune.protect`: the anchor, or another method, inside a trainer of transformers or TRL."""

import os
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

from transformers import Trainer

from keeptune.errors import InputError
from keeptune.integrations.callback import ForgettingCallback
from keeptune.integrations.destination import choose_folder
from keeptune.integrations.protection import Protection
from keeptune.integrations.support import require_drivable, require_supported
from keeptune.setup.prompts import PromptSource
from keeptune.setup.settings import Config
from keeptune.setup.sources import ProbeSources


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
) -> Protection:
    """Make the next `trainer.train()` keep what the model knew, and report what it learned and lost.

    The arguments are those of `keeptune.tune`, but a budget only judges. Learning is measured on the
    trainer's eval_dataset unless `eval_learn` is given. After training, the trainer's model is the
    protected one, and the returned object has the `result` and the run's `folder`.
    """
    if not isinstance(trainer, Trainer):
        raise InputError(
            f"protect takes a Trainer or SFTTrainer, not a {type(trainer).__name__}. "
            "To fine-tune a model without one, call keeptune.tune."
        )
    if any(isinstance(callback, ForgettingCallback) for callback in trainer.callback_handler.callbacks):
        raise InputError(
            "This trainer is already protected, or has a ForgettingCallback. protect measures too, "
            "so call it once and add no callback."
        )
    require_drivable(trainer)
    require_supported(trainer.args, trainer.model)
    choose_folder(out, trainer.args.output_dir)

    protection = Protection(
        trainer,
        method,
        anchor_data,
        out=out,
        eval_learn=eval_learn,
        eval_keep=eval_keep,
        prompts=prompts,
        probe_tokens=probe_tokens,
        budget=budget,
        strict=strict,
        text=text,
        tokenizer=tokenizer,
        config=config,
    )
    train, training_step = trainer.train, trainer.training_step

    # Callbacks come too late for two things: a checkpoint replaces the weights before the first
    # event, and the gradients are clipped before the one that precedes the optimiser's step.
    @wraps(train)
    def protected_train(resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        protection.before_train(resume_from_checkpoint)
        return train(resume_from_checkpoint, *others, **options)

    @wraps(training_step)
    def protected_step(*given: Any, **options: Any) -> Any:
        return protection.micro_step(partial(training_step, *given, **options))

    trainer.train, trainer.training_step = protected_train, protected_step
    trainer.add_callback(protection)
    return protection
