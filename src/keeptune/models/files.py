"""Finding a model's files, in a folder or on the hub, and the base of an adapter. No pickle is accepted."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from keeptune import hub
from keeptune.errors import InputError, first_line
from keeptune.runs.cache import keep, kept
from keeptune.runs.checksums import CONTENTS_FILE, Contents
from keeptune.runs.folder import RunFolder, read_record
from keeptune.runs.paths import local_path, short_name

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Marks a local base. A folder's bare name could be a hub id, and would fetch a stranger's model.
LOCAL = ".../"


def find(location: str, name: str) -> Path | None:
    """A file of the model, downloaded if need be, or None where the model has no such file."""
    if Path(location).is_dir():
        path = Path(location) / name
        return path if path.is_file() else None
    return hub.find(location, name)


def pretrained(location: str, weights: bool = False) -> dict[str, Any]:
    """The arguments with which `from_pretrained` reads the same files as `find`."""
    # On a GPU, transformers would otherwise download code from the hub and run it, and fail when offline.
    own: dict[str, Any] = {"use_kernels": False} if weights else {}
    if Path(location).is_dir():
        return {"pretrained_model_name_or_path": location, **own}
    model = hub.snapshot(location)
    offline = {"local_files_only": True} if model.failure else {}
    # A model's class first looks for an adapter, with options of its own, and would wait for the hub.
    own |= {"adapter_kwargs": offline} if weights and offline else {}
    return {"pretrained_model_name_or_path": model.repository, "revision": model.commit, **offline, **own}


def unknown_model(location: str, cause: str) -> InputError:
    return InputError(f"No model at {location} ({cause}). Give a model's folder or hub id.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). Save the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Save the model again.")
    return content


def read_adapter_config(path: Path) -> dict[str, Any]:
    """With its base's revision in the base's name, as keeptune writes it everywhere."""
    config = read_json(path)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    # Unsloth once signed its adapters in this field.
    if name and revision and revision != "unsloth" and not name.startswith(LOCAL) and not local_path(name):
        config["base_model_name_or_path"] = f"{name}@{revision}"
    return config


def weight_files(location: str, stem: str) -> list[Path]:
    if single := find(location, f"{stem}.safetensors"):
        return [single]
    index = find(location, f"{stem}.safetensors.index.json")
    names = sorted(set(read_json(index).get("weight_map", {}).values())) if index else []
    if not names or not all(str(name).endswith(".safetensors") for name in names):
        hub.require_served(location, "weights")
        raise InputError(
            f"{location} has no weights in safetensors form ({stem}.safetensors). keeptune never loads "
            "pickles (.bin, .pt), which can run code. If you trust the files, load the model yourself "
            "and save it again with save_pretrained."
        )
    shards = {name: find(location, name) for name in names}
    if missing := [name for name, path in shards.items() if path is None]:
        hub.require_served(location, "weights")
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


def public_name(address: str, digest: str) -> str:
    """What the adapter's config may call its base. A folder's path stays in the user's cache."""
    if not local_path(address):
        return hub.split(address)[0]
    keep(digest, address)
    return LOCAL + short_name(address)


def trained_on(adapter: str) -> str | None:
    """The digest of the adapter's base, if keeptune made it."""
    if contents := find(adapter, CONTENTS_FILE):
        return read_record(contents, Contents).base
    run = RunFolder(Path(adapter).parent)
    return run.manifest().inputs.get("model") if run.finished and run.model == Path(adapter) else None


def local_model(name: str, digest: str | None, tuned: str) -> str | None:
    """The base of that short name: where it was, in the working folder, or near the model tuned from it."""
    places = [Path(remembered)] if (remembered := digest and kept(digest)) else []
    places += [folder / name for folder in (Path.cwd(), *Path(tuned).parents[:3])]
    return next((str(place) for place in places if place.is_dir() and place.resolve() != Path(tuned)), None)


def located(name: str, digest: str | None, adapter: str) -> str:
    """Where the base of that public name is."""
    if not name.startswith(LOCAL):
        return name
    name = name.removeprefix(LOCAL)
    if place := local_model(name, digest, adapter):
        return place
    raise InputError(
        f"The adapter {adapter} was trained on a local model, {name}, which cannot be found. In its "
        "adapter_config.json, set base_model_name_or_path to that model's folder."
    )


def another_base(adapter: str, base: str) -> InputError:
    return InputError(
        f"{base} is not the model that the adapter {adapter} was trained on: its weights or its config.json "
        "differ, or have changed since. Give that model as BASE, or put its folder in adapter_config.json as "
        "base_model_name_or_path. To use another on purpose, copy adapter_config.json and "
        "adapter_model.safetensors to a folder of their own."
    )
