"""Rounding a saved model's tensors file by file, so that none is lost to a model class that lacks it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from keeptune.errors import InputError
from keeptune.models import files
from keeptune.models.portable import editing


def write_rounded(source: Path, folder: Path, dtype: str, base: Sequence[Path]) -> float | None:
    """Write the weights of `source` to `folder`, and return the share of the update that is left.

    The update is the difference from the weight files `base`. The share is the projection of the rounded
    update on the exact one: rounding noise leaves it near 1, and weights that fall back to the base's lower
    it. None where there is nothing to compare.
    """
    homes = {name: file for file in base for name in files.tensor_shapes([file])}
    mixed = bool(base) and files.commonest_dtype(list(base)) == dtype
    left = whole = 0.0
    size = 0
    for file in files.weight_files(str(source), "model"):
        tensors = load_file(file)
        for name, exact in tensors.items():
            if not exact.is_floating_point():
                continue
            start = _read(homes[name], name) if name in homes else None
            # Some families keep a few tensors, such as a router's bias, finer than the rest.
            rounded = exact.to(start.dtype if mixed and start is not None else getattr(torch, dtype))
            if rounded.isinf().sum() > exact.isinf().sum():
                raise InputError(f"{name} has values too large for {dtype}. Give --dtype bfloat16.")
            if start is not None and start.shape == exact.shape:
                update = exact.float() - start.float()
                left += float((update * (rounded.float() - start.float())).nansum())
                whole += float(update.square().nansum())
            tensors[name] = rounded
        save_file(tensors, folder / file.name, {"format": "pt"})
        size += sum(tensor.nbytes for tensor in tensors.values())
    with editing(folder / "model.safetensors.index.json") as index:
        index.setdefault("metadata", {})["total_size"] = size
    with editing(folder / "config.json") as config:
        _name_dtype(config, dtype)
        config["dtype"] = config["torch_dtype"] = dtype
    return left / whole if whole else None


def _read(file: Path, name: str) -> torch.Tensor:
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def _name_dtype(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif isinstance(value, dict):
            _name_dtype(value, dtype)
