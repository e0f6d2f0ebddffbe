"""What a run reads, and whether its folder already holds that run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.encode import tokenizer_digest
from keeptune.inputs.reader import Reader, Source, Sources, weighted_entries
from keeptune.methods import check_stack
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths, named_in
from keeptune.seeds import short_hash
from keeptune.setup.settings import (
    Config,
    TuneSettings,
    build,
    configured,
    with_anchor_data,
)
from keeptune.setup.sources import ProbeFile, Prompts, as_begun, open_other
from keeptune.train.method import Method


@dataclass(frozen=True)
class Inputs:
    """What a run reads. Opening them is cheap, and fails at once for a missing file."""

    model: ModelSource
    data: Reader
    probes: list[ProbeFile]
    method_files: dict[str, Reader]
    prompts: Prompts | None = None
    tuned: ModelSource | None = None  # the fine-tune of `model` that is to be repaired
    earlier: Sequence[Source] = ()  # the data of earlier stages, in case their rows are lost

    def names(self) -> list[str]:
        """Of all that was given, as messages have them."""
        readers = [reader for reader, _ in self.data.sources()]
        readers += [*(file.reader for file in self.probes), *self.method_files.values()]
        models = filter(None, [self.model, self.tuned])
        names = [name for model in models for name in (*model.names, model.location)]
        return [*names, *(reader.name for reader in readers)]

    @cached_property
    def digests(self) -> dict[str, str]:
        readers = {"data": self.data} | {
            f"{file.role} probe {file.name}": file.reader for file in self.probes
        }
        digests = {role: reader.digest() for role, reader in (readers | self.method_files).items()}
        if any(times != 1 for times in self.data.repeats.values()):
            digests["weighting of the data"] = short_hash(list(self.data.repeats.values()))
        if self.prompts:
            digests["prompts file"] = self.prompts.digest()
        if self.tuned:
            digests["tuned model"] = self.tuned.digest
        return digests | {
            "model": self.model.digest,
            "tokenizer": tokenizer_digest(self.model.tokenizer),
        }


def earlier_sources(given: Sources | None) -> list[Source]:
    return [] if given is None else [source for source, _ in weighted_entries(given)]


def open_method_files(methods: Sequence[Method], settings: TuneSettings) -> dict[str, Reader]:
    return {role: open_other(path, settings) for method in methods for role, path in method.files().items()}


@dataclass(frozen=True)
class Request:
    """What was asked for. If `folder` holds a run, it is this one."""

    command: str
    folder: RunFolder
    inputs: Inputs
    settings: TuneSettings
    methods: list[Method]
    identity: dict[str, Any]
    digests: dict[str, str]
    stored: dict[str, Any]  # the choices of the run in the folder
    names: list[str]  # all that may be a path


def open_request(
    command: str, folder: RunFolder, inputs: Inputs, settings: TuneSettings, methods: list[Method]
) -> Request:
    if folder.used:
        inputs.model.keep_tokenizer(folder.manifest().inputs.get("tokenizer"))
    fingerprints = {role: one for method in methods for role, one in method.fingerprints().items()}
    digests = inputs.digests | folder.comparable(fingerprints)
    names, identity, stored = [*inputs.names(), *named_in(settings.model_dump())], settings.identity(), {}
    if folder.used:
        identity, stored = as_begun(identity, folder.manifest()), folder.manifest().settings
        folder.require_same_run(command, Paths(names).requested(folder, identity), digests)
        if "earlier_stages" in stored and bool(stored["earlier_stages"]) != bool(inputs.model.run):
            raise InputError(
                f"{folder.path} holds another run: one starts from a run folder, with its earlier stages, "
                "and the other from the model alone. Choose a new --out, or repeat the original command."
            )
    if stored and not folder.finished:
        # The run resumes as it began, even if a later release has other defaults.
        tables = (stored["methods"][one.name] | settings.methods.get(one.name, {}) for one in methods)
        methods = [
            type(one)(one.Settings.model_validate(table)) for one, table in zip(methods, tables, strict=True)
        ]
    return Request(command, folder, inputs, settings, methods, identity, digests, stored, names)


def tune_settings(config: Config, arguments: Mapping[str, Any]) -> TuneSettings:
    """The arguments `anchor_data` and `scorer` stand for settings of a method."""
    settings = build(TuneSettings, config, arguments)
    tables = dict(settings.methods)
    if (path := arguments.get("anchor_data")) is not None:
        tables = with_anchor_data(tables, settings.method, path)
    if (path := arguments.get("scorer")) is not None:
        tables["train-attention"] = tables.get("train-attention", {}) | {"scorer": os.fspath(path)}
    if tables == settings.methods:
        return settings
    return build(TuneSettings, config, {**arguments, "methods": tables})


def chosen_methods(settings: TuneSettings, config: Config) -> list[Method]:
    kinds = check_stack(settings.method)
    return [configured(kind, settings.methods.get(name), config) for name, kind in kinds.items()]
