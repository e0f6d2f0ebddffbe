"""Quantised weights: QLoRA's 4-bit base, and checkpoints that are stored quantised."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from keeptune.errors import InputError
from keeptune.models.placement import Placement

FOUR_BIT = "bitsandbytes 4-bit"
# Their kernels are made for serving. Transformers expands them to ordinary weights as it loads them.
EXPANDED = "mxfp4", "fp8"
_BLOCK = 64  # weights that share a scale
_MOST_ERROR = 0.2  # NF4 misses normal weights by 0.09 of their norm


def _settings(config: Any) -> dict[str, Any]:
    """A stored config's own dictionary, or a copy of a loaded model's settings."""
    found = (getattr(one, "quantization_config", None) for one in (config, config.get_text_config()))
    settings: Any = next(filter(None, found), {})
    return settings if isinstance(settings, dict) else settings.to_dict()


def method_of(config: Any) -> str | None:
    if not (settings := _settings(config)):
        return None
    if settings.get("load_in_4bit"):
        return FOUR_BIT
    method = settings.get("quant_method", "bitsandbytes")
    return getattr(method, "value", method)


def untrainable(name: str, method: str) -> InputError:
    qlora = ", or tune the 4-bit model by its name or folder with --4bit, which saves an adapter"
    return InputError(
        f"{name} is quantised ({method}), so its weights can neither be trained nor take a merged update. "
        f"Give the unquantised model{qlora if method == FOUR_BIT else ', with --4bit if memory is short'}."
    )


def loading_options(config: Any, four_bit: bool, placement: Placement, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`, which must be given this `config`: the stored settings in it are changed."""
    method, on_device = method_of(config), {"device_map": {"": placement.device}}
    if method in EXPANDED:
        _settings(config)["dequantize"] = True
    elif method == FOUR_BIT:
        _settings(config)["bnb_4bit_compute_dtype"] = dtype
        return on_device
    elif four_bit:
        settings = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
        return on_device | {"quantization_config": settings}
    return {}


def require_bitsandbytes(name: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError(
            f"{name} in 4 bits needs bitsandbytes. In keeptune's folder, run: pip install '.[qlora]'"
        )


def keep_trainable(model: Any) -> None:
    """On some CPUs a pass in evaluation mode repacks 4-bit weights, after which no gradient passes them."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def require_sound_kernel(model: Any, name: str) -> None:
    """With AVX-512, bitsandbytes 0.50 reads the wrong scales unless each row is a whole number of blocks."""
    from bitsandbytes import functional, nn

    widths = {layer.in_features for layer in model.modules() if isinstance(layer, nn.Linear4bit)}
    for width in sorted(width for width in widths if width % _BLOCK):
        weights = torch.randn(width, _BLOCK, generator=torch.Generator().manual_seed(0))
        weights[::2] *= 10  # neighbouring blocks get different scales
        weights = weights.view(_BLOCK, width).to(model.device)
        read = functional.dequantize_4bit(*functional.quantize_4bit(weights, quant_type="nf4"))
        if (read - weights).norm() > _MOST_ERROR * weights.norm():
            raise InputError(
                f"On this device, bitsandbytes garbles layers of width {width}, which {name} has. "
                "Use a GPU, or the unquantised model without --4bit."
            )
