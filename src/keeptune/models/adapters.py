"""Making a model trainable, whole or through LoRA, and loading and merging PEFT adapters."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from keeptune.errors import InputError, first_line, listed
from keeptune.models import migration, quantisation
from keeptune.models.experts import expert_weights
from keeptune.models.modes import evaluating, seeded, shared_copy
from keeptune.models.multimodal import is_multimodal, towers
from keeptune.models.sharding import is_sharded, original
from keeptune.seeds import keyed_seed

# An embedding this much shorter than the median was never trained.
_UNTRAINED_NORM = 0.05
_NOTABLE_SHARE = 0.02  # of the weights in the blocks; routers and convolutions have less


def trainable(
    base: Any,
    rank: int,
    seed: int,
    tokens: Sequence[int] = (),
    unadapted: bool = False,
    alpha: float | None = None,
    checkpoint: Path | None = None,
    **lora: Any,
) -> Any:
    """A model to train, which shares with `base` every weight that stays frozen. Rank 0 trains all.

    `base` stays the starting model whatever is trained, so LoRA needs no second copy of it, and
    nothing relies on "adapter off" being the same thing. With `unadapted`, what LoRA does not reach,
    such as embeddings and norms, is trained whole. A multimodal model's other towers stay frozen.
    If the `checkpoint` exists, what is trained is what that holds. `lora` overrides fields of LoraConfig.
    """
    copy = not is_sharded(base)  # sharding makes the copy, a slice at a time
    base = original(base)
    begun = migration.trained_parts(checkpoint, base)
    method = quantisation.method_of(base.config) if getattr(base, "is_quantized", False) else None
    if method and not (rank and (begun or method == quantisation.FOUR_BIT)):
        raise quantisation.untrainable(base.name_or_path, method)
    model = shared_copy(base)
    frozen = {name: tower for name, tower in towers(model).items() if name not in begun}
    if rank:
        stacks = [name for name in expert_weights(model) if not name.startswith(tuple(frozen))]
        stacks = [name for name in stacks if not begun or f"{name.rpartition('.')[0]}.lora_A" in begun]
        spared = [name for name in _unadaptable(model) if f"{name}.lora_A" not in begun]
        config = LoraConfig(
            r=rank,
            lora_alpha=alpha or 2 * rank,
            target_modules="all-linear",
            target_parameters=sorted({".".join(name.split(".")[-2:]) for name in stacks}) or None,
            exclude_modules=_all_within([*frozen, *spared]),
            task_type="SEQ_CLS" if type(base).__name__.endswith("Classification") else "CAUSAL_LM",
            trainable_token_indices=_token_rows(model, list(tokens)) if tokens else None,
        )
        config = replace(config, **lora)
        if config.lora_dropout and config.target_parameters:
            raise InputError(
                "LoRA on experts cannot have dropout. Leave out --lora-dropout, or name layers other than "
                "the experts with --lora-target-modules."
            )
        with seeded(keyed_seed(seed, "lora")), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2's layers itself
            model = get_peft_model(model, config)
        for name, weight in model.named_parameters() if unadapted else ():
            wanted = not begun or name.removeprefix(migration.WRAPPED) in begun
            weight.requires_grad_(wanted and (".base_layer." not in name or ".lora_" in name))
    else:
        for weight in model.parameters():
            weight.requires_grad_(weight.is_floating_point())
    for tower in frozen.values():
        tower.requires_grad_(False)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(torch.float32, copy=copy)
    return model


def _unadaptable(model: nn.Module) -> list[str]:
    """Mamba's kernel reads the weight of its output layer directly, and would pass by an adapter there.
    Some routers are linear layers that return their choices too, which PEFT cannot add to."""
    modules = dict(model.named_modules())
    mixers = [name for name, one in modules.items() if hasattr(one, "A_log") and hasattr(one, "D")]
    routers = [name for name, one in modules.items() if isinstance(one, nn.Linear) and hasattr(one, "top_k")]
    return [*(f"{name}.out_proj" for name in mixers), *routers]


def _all_within(modules: Sequence[str]) -> str | None:
    """A pattern for these modules and their parts, in whichever block they are."""
    names = sorted({re.sub(r"\d+", r"\\d+", re.escape(name)) for name in modules})
    return rf"({'|'.join(names)})(\..*)?" if names else None


def unreached(model: Any) -> str | None:
    """A warning, if LoRA leaves a notable share of the language model's matrices as they are."""
    if not isinstance(getattr(model, "active_peft_config", None), LoraConfig):
        return None
    inner = model.get_base_model()
    decoder = inner.get_decoder() if is_multimodal(inner.config) else inner.base_model
    sizes: Counter[str] = Counter()  # by the end of the name, which is empty for those that it reaches
    for name, layer in decoder.named_modules():
        if isinstance(layer, LoraLayer):
            sizes[""] += layer.in_features * layer.out_features * getattr(layer, "num_experts", 1)
        elif not (
            isinstance(layer, nn.Embedding) or re.search("base_layer|lora_|token_adapter|lm_head", name)
        ):
            for own, weight in layer.named_parameters(recurse=False):
                if weight.ndim > 1 and not (weight.requires_grad or own.endswith("bias")):
                    sizes[".".join(f"{name}.{own}".removesuffix(".weight").split(".")[-2:])] += weight.numel()
    share = 1 - sizes[""] / sizes.total()
    if share < _NOTABLE_SHARE:
        return None
    names = listed([name for name, _ in sizes.most_common() if name])
    return f"LoRA does not reach {share:.0%} of the weights in the blocks ({names}). --lora 0 trains them."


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
            config = PeftConfig.from_pretrained(location)
            renaming = _fit_text_only(config, base, shapes)
            return PeftModel.from_pretrained(
                base, location, config=config, key_mapping=renaming, strict_adapter_check="error"
            )
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"The adapter {name} did not load, so nothing was measured: {first_line(error)[:200]}... "
            f"Its file holds {listed(sorted(shapes))}. Check that it was made for this base model, and "
            "that the model was not wrapped twice (by PEFT, DDP or torch.compile) when it was saved."
        ) from error


def _fit_text_only(config: Any, base: Any, keys: Iterable[str]) -> dict[str, str] | None:
    """An adapter may have been made on a multimodal model's language model, loaded alone.

    If so, point its `config` at the same layers within the whole, and return how its keys are renamed.
    """
    renamed = migration.renamer(base)
    if all(renamed(key) == key for key in keys):
        return None
    config.exclude_modules = _all_within([*towers(base), *_unadaptable(base)])
    if isinstance(config.target_modules, set):
        config.target_modules = set(map(renamed, config.target_modules))
    if isinstance(tokens := getattr(config, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {renamed(name): rows for name, rows in tokens.items()}
    return migration.new_prefixes(base)


def merge(model: Any, name: str, dtype: torch.dtype | None = None) -> Any:
    """Fold an adapter into the weights, out of place. In fp32, make sure that this changed nothing.

    Give the `dtype` that the result is meant for: a sum that was rounded to bf16 stays so in any other.
    """
    if not isinstance(model, PeftModel):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError(
            f"The adapter {name} is a prompt, which cannot be merged. Start from its base model."
        )
    expected = _trial_logits(model) if model.dtype == torch.float32 else None
    if model.dtype not in (torch.float32, dtype or model.dtype):
        model.to("cpu", torch.float32)  # the device may have no room for that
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
    if expected is not None and _differ(_trial_logits(merged), expected):
        raise InputError(
            f"Merging the adapter {name} changes its outputs. Merge it with the tool that made it."
        )
    return merged


def _differ(logits: Tensor, expected: Tensor) -> bool:
    """At most positions. At a single one, a model can amplify rounding a hundredfold or more."""
    return bool((logits - expected).abs().amax(-1).median() > 1e-3 * expected.abs().max())


def _trial_logits(model: Any) -> Tensor:
    with evaluating(model):
        return model(input_ids=torch.arange(8, device=model.device)[None]).logits


def _adapts(layer: Any) -> bool:
    return hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save")


def _untie(model: Any, head: Any) -> None:
    """An update to one of two tied matrices must not reach the other, here or after a reload."""
    layer = (
        head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
    )
    layer.weight = torch.nn.Parameter(layer.weight.data.clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def describe(model: Any) -> str:
    """The adapter settings that decide what a loaded model computes, beside its weights."""
    if not isinstance(model, PeftModel):
        return ""
    return repr(
        [(type(module).__name__, getattr(module, "scaling", None)) for module in model.modules()]
    ) + repr([model.active_adapters, model.has_active_enabled_adapter])
