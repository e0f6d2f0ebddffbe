"""Saving the tuned model in the standard form."""

from pathlib import Path
from typing import Any

import torch

from keeptune import hub
from keeptune.models import adapters, files, k_adapter
from keeptune.models.extras import extras_of
from keeptune.models.portable import make_portable
from keeptune.models.source import ModelSource
from keeptune.processes import on_first
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import record_contents

_SAMPLING_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "top_h",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)


@on_first
def save_model(
    model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype | None, adapter_for: ModelSource | None
) -> None:
    """Save the adapter alone, naming `adapter_for` as its base, or else the whole model. Changes `model`."""
    extras = extras_of(model)
    if adapter_for:
        name = files.public_name(adapter_for.address, adapter_for.digest)
        model.active_peft_config.base_model_name_or_path = name
        model.active_peft_config.revision = hub.commits().get(adapter_for.address)
    else:
        model = adapters.merge(model, "that was just trained", dtype)
        model = model.to(dtype) if dtype else model
        # Many published configs hold sampling options that they never use. Transformers loads such a
        # config, and then refuses to save it.
        if model.can_generate() and not model.generation_config.do_sample:
            for name in _SAMPLING_OPTIONS:
                setattr(model.generation_config, name, None)
    with replacing(folder) as partial:
        if adapter_for:
            home = partial
            model.save_pretrained(home, save_embedding_layers=False)
        else:
            home = k_adapter.save_beside(model, partial) if hasattr(model, k_adapter.NAME) else partial
            model.save_pretrained(home, state_dict=model.state_dict() | extras.tensors())
            extras.require_whole(model, home)
        tokenizer.save_pretrained(home)
        extras.copy_files(home, tokenizer)
        make_portable(home, tokenizer)
        (partial / "README.md").unlink(missing_ok=True)  # PEFT's names the base's folder
        record_contents(partial, adapter_for.digest if adapter_for else None)


def stop_at(model: Any, tokens: list[int]) -> bool:
    """Make generation end at the tokens that training ends answers with. True if it did not already."""
    known = model.generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or [])
    missing = [token for token in tokens if token not in known]
    if missing:
        model.generation_config.eos_token_id = known + missing
    return bool(missing)
