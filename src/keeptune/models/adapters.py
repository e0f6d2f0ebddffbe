"""Making a model trainable, whole or through LoRA or QLoRA, and loading and merging PEFT adapters."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from keeptune.errors import InputError, first_line, listed
from keeptune.models.modes import evaluating, seeded, shared_copy
from keeptune.models.placement import Placement
from keeptune.models.sharding import original
from keeptune.seeds import keyed_seed

# An embedding this much shorter than the median was never trained.
_UNTRAINED_NORM = 0.05
_BLOCK = 64  # weights that share a scale
_MOST_ERROR = 0.2  # NF4 misses normal weights by 0.09 of their norm


def trainable(
    base: Any,
    rank: int,
    seed: int,
    tokens: Sequence[int] = (),
    unadapted: bool = False,
    alpha: float | None = None,
) -> Any:
    """A model to train, which shares with `base` every weight that stays frozen. Rank 0 trains all.

    `base` stays the starting model whatever is trained, so LoRA needs no second copy of it, and
    nothing relies on "adapter off" being the same thing. With `unadapted`, what LoRA does not reach,
    such as embeddings and norms, is trained whole.
    """
    base = original(base)
    model = shared_copy(base)
    if rank:
        config = LoraConfig(
            r=rank,
            lora_alpha=alpha or 2 * rank,
            target_modules="all-linear",
            task_type="SEQ_CLS" if type(base).__name__.endswith("Classification") else "CAUSAL_LM",
            trainable_token_indices=_token_rows(model, list(tokens)) if tokens else None,
        )
        with seeded(keyed_seed(seed, "lora")), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2's layers itself
            model = get_peft_model(model, config)
        for name, weight in model.named_parameters() if unadapted else ():
            weight.requires_grad_(".base_layer." not in name)
    else:
        for weight in model.parameters():
            weight.requires_grad_(weight.is_floating_point())
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(torch.float32, copy=True)
    return model


def open_for_merging(weight: Any) -> None:
    """Give a frozen weight memory of its own, in fp32: bf16 would round a small update away."""
    weight.data = weight.data.to(torch.float32, copy=True)
    weight.takes_merges = True


def takes_merges(weight: Tensor) -> bool:
    return hasattr(weight, "takes_merges")


def changing_weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad or takes_merges(weight)
    }


def trained_share(model: nn.Module) -> float:
    sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
    return sum(size for size, trained in sizes if trained) / sum(size for size, _ in sizes)


def _token_rows(model: Any, tokens: list[int]) -> dict[str, list[int]]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head is None or embedding.weight is head.weight else [embedding, head]
    return {name: tokens for name, module in model.named_modules() if module in layers}


def untrained_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    norms = torch.linalg.vector_norm(
        original(model).get_input_embeddings().weight, dim=1, dtype=torch.float32
    )
    untrained = (norms < _UNTRAINED_NORM * norms.median()).tolist()
    return [token for token in tokens if untrained[token]]


def attach(base: Any, location: str, shapes: dict[str, tuple[str, list[int]]], name: str) -> Any:
    """Load an adapter, or fail: one that loads in part looks like a model that forgot nothing."""
    embedding = base.get_input_embeddings()
    path = next(path for path, module in base.named_modules() if module is embedding)
    for key, (_, shape) in shapes.items():
        # An adapter trained with added tokens brings the whole grown embedding.
        if (
            f"{path}." in key
            and shape[1:] == [embedding.weight.shape[1]]
            and shape[0] > len(embedding.weight)
        ):
            base.resize_token_embeddings(shape[0], mean_resizing=False)
            break
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return PeftModel.from_pretrained(base, location, strict_adapter_check="error")
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"The adapter {name} did not load, so nothing was measured: {first_line(error)[:200]}... "
            f"Its file holds {listed(sorted(shapes))}. Check that it was made for this base model, and "
            "that the model was not wrapped twice (by PEFT, DDP or torch.compile) when it was saved."
        ) from error


def merge(model: Any, name: str) -> Any:
    """Fold an adapter into the weights, out of place, and make sure that this changed nothing."""
    if not isinstance(model, PeftModel):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError(
            f"The adapter {name} is a prompt, which cannot be merged. Start from its base model."
        )
    ids = torch.arange(8, device=model.device)[None]
    with evaluating(model):
        expected = model(input_ids=ids).logits.float()
    inner = model.get_base_model()
    head = inner.get_output_embeddings()
    if head is not None and (_adapts(head) or _adapts(inner.get_input_embeddings())):
        _untie(inner, head)
    # PEFT merges in place, and these weights may be shared with a model that the caller still holds.
    for layer in inner.modules():
        for weight in layer.base_layer.parameters() if hasattr(layer, "base_layer") else ():
            weight.data = weight.data.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        merged = model.merge_and_unload(safe_merge=True)
    vars(merged).pop("peft_config", None)
    with evaluating(merged):
        error = (merged(input_ids=ids).logits.float() - expected).abs().max()
    if merged.dtype == torch.float32 and error > 1e-3 * expected.abs().max():
        raise InputError(
            f"Merging the adapter {name} changes its outputs. Merge it with the tool that made it."
        )
    return merged


def _adapts(layer: Any) -> bool:
    return hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save")


def _untie(model: Any, head: Any) -> None:
    """An update to one of two tied matrices must not reach the other, here or after a reload."""
    layer = (
        head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
    )
    layer.weight = torch.nn.Parameter(layer.weight.data.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def describe(model: Any) -> str:
    """The adapter settings that decide what a loaded model computes, beside its weights."""
    if not isinstance(model, PeftModel):
        return ""
    return repr(
        [(type(module).__name__, getattr(module, "scaling", None)) for module in model.modules()]
    ) + repr([model.active_adapters, model.has_active_enabled_adapter])


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError("--4bit needs bitsandbytes. In keeptune's folder, run: pip install '.[qlora]'")


def four_bit_options(placement: Placement, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`: QLoRA's base, whose linear layers are held in four bits."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": placement.device}}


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
                "Leave out --4bit, or use a GPU."
            )
