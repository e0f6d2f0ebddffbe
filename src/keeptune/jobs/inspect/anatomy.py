"""Finding the parts of a model without knowing its family: blocks, attention, MLPs and matrices."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from keeptune.errors import InputError

_DOWN_PROJECTIONS = {"down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2"}


def blocks_of(model: Any) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
    if not lists:
        raise InputError(
            f"{type(model).__name__} keeps no list of layers, so it cannot be inspected. "
            "Compare the two with `keeptune check`."
        )
    return max(lists, key=lambda found: (len(found) == depth, sum(map(Tensor.numel, found.parameters()))))


def attentions_of(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if "Attention" in type(module).__name__]


def down_projection_of(block: nn.Module) -> nn.Module | None:
    """The last linear layer of the MLP, where the block has one MLP that every token passes through."""
    attending = {module for attention in attentions_of(block) for module in attention.modules()}
    found = [
        module
        for name, module in block.named_modules()
        if name.rpartition(".")[2] in _DOWN_PROJECTIONS and "expert" not in name and module not in attending
    ]
    return found[0] if len(found) == 1 else None


def matrices_of(block: nn.Module) -> dict[str, Tensor]:
    """Each as [outputs, inputs], which GPT-2's Conv1D stores the other way round."""
    return {
        name: module.weight.T if isinstance(module, Conv1D) else module.weight
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
