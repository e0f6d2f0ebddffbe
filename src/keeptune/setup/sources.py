"""Opening the user's files as every command does. It imports nothing slow."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.combined import Sources, open_sources
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.runs.records import BUILTIN_PREFIX, Manifest, Role
from keeptune.setup.prompts import Prompts, PromptSource, read_prompts
from keeptune.setup.settings import CheckSettings, DataSettings

# A file, "NAME=FILE", loaded rows, a list of those, or a mapping from names to them.
ProbeSources = Source | Sequence[Source] | Mapping[str, Source] | None

HELD_OUT, TRAINED_ON = "held-out", "trained-on"


@dataclass(frozen=True)
class ProbeFile:
    name: str
    role: Role
    reader: Reader


def open_data(source: Sources, settings: DataSettings, group_by: str | None = None) -> Reader:
    return open_sources(source, ReadOptions(settings.columns, group_by, settings.encoding))


def as_begun(requested: dict[str, Any], stored: Manifest) -> dict[str, Any]:
    """A stored run that guessed encodings and passed over unknown fields may name them, so as to go on."""
    if "split" in stored.settings:
        return requested
    columns = {role: name for role, name in requested.get("columns", {}).items() if role != "ignore"}
    named = {
        "columns": columns or None,
        "encoding": stored.requested.get("encoding") and requested.get("encoding"),
    }
    return requested | named


def open_other(source: Source, settings: DataSettings) -> Reader:
    """Any file but the training data: --column applies only if it has those columns."""
    return Reader(source, ReadOptions(settings.columns, None, settings.encoding, strict=False))


def open_prompts(prompts: PromptSource, settings: CheckSettings) -> Prompts | None:
    if prompts is None:
        if settings.answer_tokens:
            raise InputError("answer_tokens limits the answers to --prompts. Give some, or remove it.")
        return None
    if not settings.text:
        raise InputError("--prompts shows text, and --no-text forbids that. Leave out one of the two.")
    opened = read_prompts(prompts, settings)
    for note in opened.notes:
        progress.warn(note)
    return opened


def open_probe_files(learn: ProbeSources, keep: ProbeSources, settings: DataSettings) -> list[ProbeFile]:
    roles: tuple[tuple[Role, ProbeSources], ...] = ("learn", learn), ("keep", keep)
    entries = [(role, name, source) for role, given in roles for name, source in probe_entries(given)]
    stems = [name or _stem(source, role) for role, name, source in entries]
    reserved = [HELD_OUT, TRAINED_ON] if learn is None else []
    taken = Counter([*stems, *reserved])
    probes: dict[str, ProbeFile] = {}
    for (role, name, source), stem in zip(entries, stems, strict=True):
        if not name and taken[stem] > 1 and isinstance(source, str | os.PathLike):
            stem = f"{Path(source).absolute().parent.name}/{stem}"
        if stem in probes or stem.startswith(BUILTIN_PREFIX) or stem in reserved:
            raise InputError(f"The probe name {stem} is taken. Name each file, as in --eval-keep NAME=FILE.")
        probes[stem] = ProbeFile(stem, role, open_other(source, settings))
    return list(probes.values())


def probe_entries(given: Any) -> list[tuple[str | None, Source]]:
    if given is None:
        return []
    if isinstance(given, Mapping):
        return list(given.items())
    if isinstance(given, list | tuple) and not any(isinstance(entry, Mapping) for entry in given[:1]):
        return [pair for entry in given for pair in probe_entries(entry)]
    if isinstance(given, str) and "=" in given and not Path(given).exists():
        name, _, path = given.partition("=")
        return [(name or None, path)]
    return [(None, given)]


def _stem(source: Source, role: Role) -> str:
    if not isinstance(source, str | os.PathLike):
        return role
    return Path(source).absolute().name.lstrip(".").partition(".")[0] or role
