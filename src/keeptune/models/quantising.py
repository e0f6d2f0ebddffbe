"""QLoRA's base: linear layers held in four bits, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from keeptune.errors import InputError
from keeptune.models.placement import Placement

_BLOCK = 64  # weights that share a scale
_MOST_ERROR = 0.2  # NF4 misses normal weights by 0.09 of their norm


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


def require_sound_kernel(model: Any, name: str) -> None:
    """With AVX-512, bitsandbytes 0.50 reads the wrong scales unless each row is a whole number of blocks."""
    from bitsandbytes import functional, nn

    widths = {layer.in_features for layer in model.modules() if isinstance(layer, nn.Linear4bit)}
    for width in sorted(width for width in widths if width % _BLOCK):
        weights = torch.randn(width, _BLOCK, generator=torch.Generator().manual_seed(0))
        weights[::2] *= 10  # neighbouring blocks get unlike scales
        weights = weights.view(_BLOCK, width).to(model.device)
        read = functional.dequantize_4bit(*functional.quantize_4bit(weights, quant_type="nf4"))
        if (read - weights).norm() > _MOST_ERROR * weights.norm():
            raise InputError(
                f"On this device, bitsandbytes garbles layers of width {width}, which {name} has. "
                "Leave out --4bit, or use a GPU."
            )
