"""Reading what release 0.1 stored of a model that is loaded or trained differently now.

It loaded some multimodal models as their language model alone, left other towers trainable, and gave LoRA
every linear layer and few experts. One rule covers all that: a resumed run trains the weights that its
checkpoint holds, under their present names. Its optimiser's state, which goes by position, then fits, and
the seed draws the same starting adapter, towards which the anchor shortens the update.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from keeptune.errors import InputError
from keeptune.models import files
from keeptune.models.modes import inner_model, shared_copy
from keeptune.models.multimodal import towers

WRAPPED = "base_model.model."  # what PEFT puts before every name


def new_prefixes(model: Any) -> dict[str, str]:
    """Patterns for how names begin in the language model alone, and how they begin in the whole `model`."""
    if not (hasattr(model, "get_decoder") and towers(model)):
        return {}
    paths = {module: path for path, module in model.named_modules()}
    decoder = model.get_decoder()
    decoder = getattr(decoder, "model", decoder)  # Llama 4's comes with its head
    parts = "|".join(name for name, _ in decoder.named_children())
    prefixes = {rf"^model\.(?=(?:{parts})\b)": f"{paths[decoder]}."}
    head = paths.get(model.get_output_embeddings(), "lm_head")
    return prefixes if head == "lm_head" else prefixes | {r"^lm_head\b": head}


def renamer(model: Any) -> Callable[[str], str]:
    """Gives the present name of a weight or a layer, which may follow a path such as `method/anchor/`."""
    prefixes = new_prefixes(inner_model(model))

    def renamed(key: str) -> str:
        name = key.rpartition("/")[2].removeprefix(WRAPPED)
        before = key.removesuffix(name)
        for old, new in prefixes.items():
            name = re.sub(old, new, name)
        return before + name

    return renamed


def with_present_names(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """A checkpoint's tensors. The towers' buffers, which it may lack, have never moved."""
    renamed = renamer(model)
    present = {renamed(key): tensor for key, tensor in tensors.items()}
    if present.keys() == tensors.keys():
        return tensors
    stored = model.state_dict().keys()
    return {f"model/{name}": buffer for name, buffer in model.named_buffers() if name in stored} | present


def trained_parts(checkpoint: Path | None, model: Any) -> set[str]:
    """The weights that a checkpoint holds and every module above them, as `model` would name them."""
    keys: list[str] = []
    with suppress(InputError):  # loading a damaged one gives the error that has its cure
        keys += files.tensor_shapes([checkpoint]) if checkpoint and checkpoint.exists() else ()
    stored = (key.removeprefix("model/").removeprefix(WRAPPED) for key in keys if key.startswith("model/"))
    weights = set(map(renamer(model), stored)).difference(name for name, _ in model.named_buffers())
    return {name.rsplit(".", cut)[0] for name in weights for cut in range(name.count(".") + 1)}


def with_towers_of(base: Any, tuned: Any) -> Any:
    """`tuned`, but if it was saved as the language model alone, put back among the towers of its `base`."""
    if not (beside := towers(base)) or towers(tuned):
        return tuned
    whole, renamed = shared_copy(base), renamer(base)
    own = {name: one for name, one in whole.named_parameters() if not name.startswith(tuple(beside))}
    given = {renamed(name): weight for name, weight in tuned.named_parameters()}
    if own.keys() != given.keys() or any(own[name].shape != given[name].shape for name in own):
        return tuned  # another model, for the caller to refuse
    for name, weight in own.items():
        weight.data = given[name].data
    whole.generation_config = tuned.generation_config
    return whole
