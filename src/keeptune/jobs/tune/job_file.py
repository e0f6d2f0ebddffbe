"""A job as one TOML file: reading its inputs from `--config`, and writing the file that repeats a run."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import TypeAdapter, ValidationError

from keeptune import processes
from keeptune.errors import InputError
from keeptune.inputs.reader import weighted_entries
from keeptune.runs.atomic import write_text
from keeptune.runs.cache import keep, kept
from keeptune.runs.folder import RunFolder, as_stored, hashed
from keeptune.runs.paths import local_path, named_in, short_name
from keeptune.setup.settings import JOB_KEYS, Config, ConfigFile, TuneSettings, read_config, to_toml
from keeptune.setup.sources import probe_entries

# These defaults depend on the machine, so the file states them. The others follow from the inputs.
PINNED = "lora", "batch_size", "max_length", "window"

_REQUIRED = {"model": "MODEL", "data": "DATA", "out": "--out DIR"}
_NAME: tuple[Any, str] = str, "one name or path in quotes"
_SOURCES = str | list[str] | dict[str, float], '"a.csv", ["a.csv", "b.csv"] or { "a.csv" = 3, "b.csv" = 1 }'
_PROBES = str | list[str] | dict[str, str], '"a.csv", ["a.csv", "b.csv"] or { name = "a.csv" }'
_FORMS: dict[str, tuple[Any, str]] = {
    "data": _SOURCES,
    "earlier_data": _SOURCES,
    "eval_learn": _PROBES,
    "eval_keep": _PROBES,
}
_IN_MEMORY = "<a Python object>"
_HIDDEN_FOLDER = re.compile(r"\.\.\./([0-9a-f]{8})/")
_HEADER = """\
# To repeat this run: keeptune {command} --config job.toml --out NEW_DIR
# {pinned} suit this machine and this data. Remove them to have them chosen again.
# .../ID/ stands for a folder that only your cache names. Anywhere else, it is the working folder.

"""


def read_job(config: Config) -> Mapping[str, Any]:
    """The config, with the folders that a run's own file hides."""
    if config is None or isinstance(config, Mapping):
        return config or {}
    job = ConfigFile(_revealed(read_config(config)), config)
    for key in job.keys() & JOB_KEYS:
        form, example = _FORMS.get(key, _NAME)
        with suppress(ValidationError):
            if TypeAdapter(form).validate_python(job[key], strict=True):
                continue
        raise InputError(f"{key} in {job.name} cannot be {job[key]!r}. Write it as {example}.")
    return job


def with_job(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`tune`'s arguments, with the config's inputs where they give none. Only settings stay in "config"."""
    job = read_job(arguments["config"])
    config = ConfigFile(job, getattr(job, "name", "the config"))
    found = {key: config.pop(key) for key in JOB_KEYS if key in job}
    found = {key: value for key, value in found.items() if arguments[key] is None}
    if "tokenizer" in found:
        raise InputError(
            f"{config.name} cannot hold a tokenizer. Pass it to keeptune.tune again, or save it in the "
            "model's folder and remove that line."
        )
    for key in (key for key, value in found.items() if isinstance(value, str) and value == _IN_MEMORY):
        raise InputError(
            f"{key} in {config.name} was a Python object, which no file can hold. Pass it to keeptune.tune "
            "again, or save it and write its path there."
        )
    system = config.get("system")
    if arguments["system"] is None and isinstance(system, str) and system and system == hashed(system):
        raise InputError(f"--no-text left only a hash of the system prompt in {config.name}. Give --system.")
    completed = {**arguments, **found, "config": config}
    for key in (key for key in _REQUIRED if completed[key] is None):
        raise InputError(f'{_REQUIRED[key]} is missing. Give it, or write {key} = "..." in a --config file.')
    return completed


def unpinned(settings: TuneSettings, folder: RunFolder) -> TuneSettings:
    """To state a default that the folder's run chose is to ask for that same run, so its file resumes it."""
    if not folder.used:
        return settings
    begun = folder.manifest()
    chosen = (name for name in PINNED if name not in begun.requested)
    return settings.model_copy(
        update={name: None for name in chosen if getattr(settings, name) == begun.settings.get(name)}
    )


@processes.on_first
def write_job(
    folder: RunFolder, arguments: Mapping[str, Any], settings: TuneSettings, chosen: Mapping[str, Any]
) -> None:
    """Like the rest of the folder, it names no directory, and under `--no-text` no system prompt."""
    job: dict[str, Any] = {}
    for key in ("model", "data", "out", "earlier_data", "eval_learn", "eval_keep", "prompts", "tokenizer"):
        if arguments[key] is not None and (written := _written(key, arguments[key])):
            job[key] = written
    values = as_stored(settings.model_dump(mode="json", exclude_defaults=True))
    hidden = {name: _hidden(name) for name in named_in(values)}
    for table in values.get("methods", {}).values():
        table |= {key: hidden[value] for key, value in table.items() if isinstance(value, str)}
    if settings.chat_template:
        values["chat_template"] = hidden[settings.chat_template]
    if settings.encoding:
        values["encoding"] = re.sub(r"[^,=\s][^,=]*(?==)", lambda file: hidden[file[0]], settings.encoding)
    if settings.budget is not None and settings.budget >= 1:  # as a share, it would be refused
        values["budget"] = f"{100 * settings.budget}%"
    job |= {name: chosen[name] for name in PINNED} | values
    header = _HEADER.format(command=folder.manifest().command, pinned=", ".join(PINNED))
    write_text(folder.job, header + to_toml(job))


def _written(key: str, given: Any) -> object:
    """An input, in the form that `read_job` takes."""
    probes = _FORMS.get(key) is _PROBES
    entries = probe_entries(given) if probes else weighted_entries(given) if key in _FORMS else [(given, 1)]
    sources = [entry[1 if probes else 0] for entry in entries]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        return _IN_MEMORY
    names = [_hidden(os.fspath(source)) for source in sources]  # type: ignore[arg-type]
    if probes:
        names = [f"{name}={file}" if name else file for (name, _), file in zip(entries, names, strict=True)]
    elif any(weight != 1 for _, weight in entries):
        return {file: weight for (_, weight), file in zip(entries, names, strict=True)}
    return names[0] if len(names) == 1 else names


def _hidden(name: str) -> str:
    """The id of a folder is random, because a hash of its path could be checked against guesses."""
    if not (path := local_path(name)):
        return name
    short = short_name(name)
    parent = str(path.parents[len(Path(short).parts) - 1])
    folder_id = kept(f"id of {parent}") or uuid4().hex[:8]
    keep(f"id of {parent}", folder_id)
    keep(f"folder {folder_id}", parent)
    return f".../{folder_id}/{short}"


def _revealed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_revealed(key): _revealed(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_revealed(one) for one in value]
    if isinstance(value, str):
        return _HIDDEN_FOLDER.sub(lambda found: f"{kept(f'folder {found[1]}') or '.'}/", value)
    return value
