"""Saving the tuned model in the standard form."""

from pathlib import Path
from typing import Any

import torch

from keeptune.models import adapters
from keeptune.runs.atomic import replacing


def save_model(
    model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype | None, adapter_for: str | None
) -> None:
    """Save the adapter alone, naming `adapter_for` as its base, or else the whole model. Uses `model` up."""
    if adapter_for:
        model.active_peft_config.base_model_name_or_path = adapter_for
        options = {"save_embedding_layers": False}
    else:
        model = adapters.merge(model, "that was just trained")
        model = model.to(dtype) if dtype else model
        options = {}
        # Many published configs set sampling options without sampling, which transformers loads
        # and then refuses to save.
        try:
            model.generation_config.validate(strict=True)
        except ValueError:
            model.generation_config.do_sample = True
    with replacing(folder) as partial:
        model.save_pretrained(partial, **options)
        tokenizer.save_pretrained(partial)
