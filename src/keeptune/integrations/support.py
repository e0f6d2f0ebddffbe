"""The settings that apply inside another trainer, and the trainers, models and methods that are refused."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from keeptune.errors import InputError
from keeptune.methods import check_stack
from keeptune.models.modes import inner_model
from keeptune.setup.settings import CheckSettings, Config, S, Stack, build, configured
from keeptune.train.method import Method

# These change the batch or its loss, which the trainer keeps to itself.
_UNDRIVABLE_HOOKS = "choose_batch", "weigh_targets", "scale_losses"


class ProtectSettings(CheckSettings):
    method: Stack = Field(["anchor"], min_length=1)
    methods: dict[str, dict[str, Any]] = {}  # each method's own settings, by its name


def build_settings(kind: type[S], config: Config, arguments: Mapping[str, Any]) -> S:
    settings = build(kind, config, arguments)
    if "device" in settings.model_fields_set:
        raise InputError("The trainer chooses the device. Remove device from the config.")
    return settings


def build_methods(settings: ProtectSettings, config: Config) -> list[Method]:
    for name in settings.methods.keys() - set(settings.method):
        given = "anchor_data or [methods.anchor]" if name == "anchor" else f"[methods.{name}]"
        raise InputError(f"{given} is given, but this run does not use {name}. Add it to method=.")
    kinds = check_stack(settings.method)
    for name, kind in kinds.items():
        if kind.merges:
            raise undrivable(
                name, "it changes the weights under the adapter, which the trainer does not save"
            )
        for hook in _UNDRIVABLE_HOOKS:
            if getattr(kind, hook) is not getattr(Method, hook):
                raise undrivable(name, f"it changes the batches or their loss ({hook})")
    return [configured(kind, settings.methods.get(name), config) for name, kind in kinds.items()]


def undrivable(name: str, reason: str) -> InputError:
    return InputError(
        f"The method {name} cannot run inside another trainer: {reason}. "
        f"Use keeptune.tune(..., method={name!r}), or choose another method."
    )


def require_supported(args: Any, model: Any) -> None:
    """What measuring needs: one whole causal language model, in one process, on one device."""
    elsewhere = "Train without keeptune, and measure the saved model with `keeptune check`."
    if args.deepspeed or args.fsdp:
        raise InputError(f"keeptune cannot run inside a trainer that uses DeepSpeed or FSDP. {elsewhere}")
    if args.world_size > 1 or getattr(args.distributed_state, "distributed_type", "NO") != "NO":
        raise InputError(
            "keeptune runs in one process, without DDP, DeepSpeed, FSDP or XLA. "
            "Start the script with plain python, not torchrun or accelerate launch."
        )
    if args.n_gpu > 1 or len({weight.device for weight in model.parameters()}) > 1:
        raise InputError(
            "keeptune needs the whole model on one device. Show the trainer a single GPU, as with "
            "CUDA_VISIBLE_DEVICES=0, and offload nothing."
        )
    inner = inner_model(model)
    if not _is_causal(inner):
        raise InputError(
            f"The trainer's model is a {type(inner).__name__}, not a causal language model. "
            "Give it one from AutoModelForCausalLM."
        )
    if inner is not model and model.active_peft_config.is_prompt_learning:
        raise InputError(
            "An untrained prompt already changes every output, so the trainer's model is not the one "
            f"whose forgetting matters. Use LoRA instead. Or else: {elsewhere}"
        )


def require_drivable(trainer: Any) -> None:
    """What protecting needs besides: a fixed starting model, and a step that is not taken early."""
    if trainer.model_init is not None:
        raise InputError(
            "With model_init the trainer builds another model for each run, and keeptune cannot follow it. "
            "Give the trainer model=."
        )
    optimizer = trainer.args.optim.value
    if optimizer.endswith(("lomo", "layerwise")):
        raise InputError(
            f"The optimiser {optimizer} steps during the backward pass, before the protection is added. "
            "Choose another optim."
        )


def _is_causal(model: Any) -> bool:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return False
    config = model.config
    # BERT has a class that generates, and sees the token to predict unless it is made a decoder.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return not (encoder or config.is_encoder_decoder)
