"""QLoRA's base: linear layers held in four bits, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from keeptune.errors import InputError
from keeptune.models.placement import Placement


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError("--4bit needs bitsandbytes. In keeptune's folder, run: pip install '.[qlora]'")


def loading_options(placement: Placement, dtype: torch.dtype) -> dict[str, Any]:
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": placement.device}}


def keep_trainable(model: Any) -> None:
    """On some processors a pass in evaluation mode repacks the weights, and no gradient passes them after."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
