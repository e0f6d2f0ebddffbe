"""Models that also see or hear. They are loaded whole, and only their language model is trained."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM

from keeptune.errors import InputError, first_line
from keeptune.models.modes import evaluating

_AUTO_CLASSES = AutoModelForImageTextToText, AutoModelForMultimodalLM, AutoModelForCausalLM
_ANY_INPUT = AutoModelForMultimodalLM._model_mapping
_MOST_ROUNDING = 0.05  # of the change that another token makes at its own position


def auto_class(config: Any) -> Any:
    """The one that loads all of a language model, or None for any other model.

    AutoModelForCausalLM takes some multimodal checkpoints too, and silently leaves out their other towers.
    """
    known = [one for one in _AUTO_CLASSES if type(config) in one._model_mapping]
    if AutoModelForCausalLM in known[1:]:
        causal = AutoModelForCausalLM._model_mapping[type(config)]
        known = [AutoModelForCausalLM] if causal.__name__ in (config.architectures or ()) else known
    own_code = [one for one in _AUTO_CLASSES if one.__name__ in getattr(config, "auto_map", {})]
    return next(iter(known or own_code), None)


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config or type(config) in _ANY_INPUT


def is_pipeline(config: Any) -> bool:
    """Whether it is several models that only generate together, such as a thinker and a talker."""
    return type(config) in _ANY_INPUT and _ANY_INPUT[type(config)].forward is nn.Module.forward


def towers(model: Any) -> dict[str, Any]:
    """By name, the modules and weights beside the language model, such as a vision encoder."""
    config = model.config
    if not is_multimodal(config):
        return {}
    text = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def beside(prefix: str, module: nn.Module) -> dict[str, Any]:
        found: dict[str, Any] = dict(module.named_parameters(prefix, recurse=False))
        for own, child in module.named_children():
            name = f"{prefix}.{own}".lstrip(".")
            if child not in text:
                found |= {name: child} if text.isdisjoint(child.modules()) else beside(name, child)
        return found

    if model.base_model not in text:  # a classifier's head lies outside the base model
        return beside("" if model.base_model is model else model.base_model_prefix, model.base_model)
    # A few models keep their encoders within the language model, where their configs tell them apart.
    others = {type(getattr(config, name)) for name in config.sub_configs} - {type(config.get_text_config())}
    parts = model.named_modules()
    return {name: part for name, part in parts if hasattr(part, "config") and type(part.config) in others}


def require_causal_on_text(model: Any, name: str) -> None:
    """Some of these models need a picture in every row, and some let a prompt's tokens see later ones."""
    ids = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]], device=model.device)
    cure = "Give a model that also chats without pictures or sound."
    try:
        with evaluating(model):
            first, second = (
                model(input_ids=row[None], attention_mask=torch.ones_like(row)[None]).logits[0].float()
                for row in ids
            )
    except (TypeError, ValueError, AttributeError, IndexError, NotImplementedError) as error:
        raise InputError(f"{name} cannot read text alone ({first_line(error)}). {cure}") from error
    # Rounding differs where the last token changes the batch of an expert.
    moved = (first - second).abs().mean(1)
    if moved[:-1].mean() > _MOST_ROUNDING * moved[-1]:
        raise InputError(
            f"{name} reads a prompt in both directions, so its loss on text means nothing. {cure}"
        )
