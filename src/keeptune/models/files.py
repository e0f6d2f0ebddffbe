"""Finding a model's files, in a folder or on the hub, and making sure that none is a pickle."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from keeptune.errors import InputError, first_line

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def find(location: str, name: str) -> Path | None:
    """A file of the model, downloaded if need be, or None where the model has no such file."""
    if Path(location).is_dir():
        path = Path(location) / name
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(location, name))
    except LocalEntryNotFoundError:
        return None  # offline, and not in the cache
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub client and its HTTP library share no base class
        raise unknown_model(location, first_line(error)) from error


def unknown_model(location: str, cause: str) -> InputError:
    return InputError(
        f"No model at {location}: it is not a model folder, and the Hugging Face hub does not serve it "
        f"({cause}). Check the spelling and the connection; a gated model needs `hf auth login`."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). Save the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Save the model again.")
    return content


def weight_files(location: str, stem: str) -> list[Path]:
    if single := find(location, f"{stem}.safetensors"):
        return [single]
    index = find(location, f"{stem}.safetensors.index.json")
    names = sorted(set(read_json(index).get("weight_map", {}).values())) if index else []
    if not names or not all(str(name).endswith(".safetensors") for name in names):
        raise InputError(
            f"{location} has no weights in safetensors form ({stem}.safetensors). keeptune never loads "
            "pickles (.bin, .pt), which can run code. If you trust the files, load the model yourself "
            "and save it again with save_pretrained."
        )
    shards = {name: find(location, name) for name in names}
    if missing := [name for name, path in shards.items() if path is None]:
        raise InputError(f"{location} lacks {', '.join(missing)}. Download or save the model again.")
    return [path for path in shards.values() if path]


def tensor_shapes(files: list[Path]) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each tensor, from the headers alone."""
    shapes = {}
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a mapping)
                    tensor = tensors.get_slice(name)
                    shapes[name] = _DTYPES.get(tensor.get_dtype(), tensor.get_dtype()), tensor.get_shape()
        except SafetensorError as error:
            raise InputError(
                f"{file} is damaged ({first_line(error)}). Download or save it again."
            ) from error
    return shapes


def commonest_dtype(files: list[Path]) -> str:
    sizes: Counter[str] = Counter()
    for dtype, shape in tensor_shapes(files).values():
        sizes[dtype] += shape[0] * shape[1] if len(shape) == 2 else 0
    return sizes.most_common(1)[0][0]
