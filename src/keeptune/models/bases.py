"""An adapter's base: naming it without its folder, finding it again, and knowing it from another."""

from pathlib import Path

from keeptune.errors import InputError
from keeptune.models import files
from keeptune.runs.checksums import CONTENTS_FILE, Contents
from keeptune.runs.folder import RunFolder, read_record
from keeptune.runs.kept import keep, kept
from keeptune.runs.paths import local_path, short_name

# No hub id begins so. A folder's bare name could be one, and would fetch a stranger's model.
_LOCAL = ".../"


def public_name(address: str, digest: str) -> str:
    """What the adapter's config may call its base. A folder's path stays in the user's cache."""
    if not local_path(address):
        return address
    keep(digest, address)
    return _LOCAL + short_name(address)


def trained_on(adapter: str) -> str | None:
    """The digest of the adapter's base, if keeptune made it."""
    if contents := files.find(adapter, CONTENTS_FILE):
        return read_record(contents, Contents).base
    run = RunFolder(Path(adapter).parent)
    return run.manifest().inputs.get("model") if run.finished and run.model == Path(adapter) else None


def located(name: str, digest: str | None, adapter: str) -> str:
    """Where the base of that public name is: where it was, in the working folder, or near the adapter."""
    if not name.startswith(_LOCAL):
        return name
    name, remembered = name.removeprefix(_LOCAL), digest and kept(digest)
    places = [Path(remembered)] if remembered else []
    places += [folder / name for folder in (Path.cwd(), *Path(adapter).parents[:3])]
    for place in places:
        if place.is_dir() and place.resolve() != Path(adapter):
            return str(place)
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
