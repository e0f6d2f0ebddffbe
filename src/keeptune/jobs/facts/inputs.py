"""What the `facts` commands share: their common settings, files of facts, and the language model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder, tokenizer_digest
from keeptune.inputs.facts import Fact, fact_of
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.inputs.rows import Row
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import unsharded_placement
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths, named_in
from keeptune.setup import defaults
from keeptune.setup.rows import read_rows
from keeptune.setup.run import open_run
from keeptune.setup.settings import FREE_TO_CHANGE, Config, read_config


class FactSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    columns: dict[str, str] = {}
    encoding: str | None = None
    trust_remote_code: bool = False
    max_length: int | None = Field(None, ge=8)
    seed: int = 0
    device: Literal["cpu", "cuda", "mps"] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    micro_batch_tokens: int | None = Field(None, ge=1)

    def reader(self, source: Source, strict: bool = False, facts: bool = False) -> Reader:
        """Unless `strict`, the file need not have the columns that `--column` names."""
        return Reader(source, ReadOptions(self.columns, None, self.encoding, strict, facts=facts))


def with_preset(arguments: Mapping[str, Any], config: Config, published: Mapping[str, Any]) -> dict[str, Any]:
    """A command's arguments, with its preset filling in what neither they nor the config set."""
    given = {key: value for key, value in arguments.items() if value is not None}
    if "preset" not in given:
        return given
    if given["preset"] != "published":
        raise InputError(f"There is no preset {given['preset']!r}. The only one is published.")
    configured = read_config(config)
    return {key: value for key, value in published.items() if key not in configured} | given


@dataclass(frozen=True)
class FactFile:
    name: str
    digest: str
    facts: list[Fact]


def read_facts(
    source: Source,
    settings: FactSettings,
    warnings: progress.Warnings,
    stated: bool = False,
    strict: bool = False,
) -> FactFile:
    """With `stated`, only the facts whose document gives the answer."""
    reader = settings.reader(source, strict, facts=True)

    def check(row: Row) -> str | None:
        if (fact := fact_of(row.content)) is None:
            raise InputError(
                f"{row.file}, line {row.line}: these are not facts ({reader.detected}). A fact has "
                "the columns subject, relation and object, or document, question and answer."
            )
        if stated and not fact.document:
            return "it has no document; add one, or name its column with --column document=NAME"
        if stated and not fact.span_in(fact.document):
            return "its answer is not in its document; write it as the document does, or add that to aliases"
        return None

    facts = [fact for _, row in read_rows(reader, warnings, check) if (fact := fact_of(row.content))]
    return FactFile(reader.name, reader.digest(), facts)


def files_by_stem(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """The files of a folder, by their names up to the first dot."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds the sets.")
    return {file.name.partition(".")[0]: file for file in sorted(path.iterdir())}


class BaseLM:
    """The language model that learns the facts, opened but not loaded. `length` is the default max_length."""

    def __init__(self, source: ModelSource, settings: FactSettings, length: int | None = None) -> None:
        if source.labels:
            raise InputError(f"{source.name} is a classifier. Facts need a causal language model.")
        self.source, self._settings = source, settings
        self.placement = unsharded_placement(settings.device, settings.precision)
        self.encoder = Encoder(source.tokenizer)
        default = length and min(length, source.context_length)
        self.max_length = defaults.max_length(settings.max_length or default, source, self.placement)

    def load(self, dtype: Any = None) -> tuple[Any, CausalLM]:
        model = self.source.load(self.placement, dtype, merge=True)
        tokens = self._settings.micro_batch_tokens or defaults.micro_batch_tokens(self.placement)
        return model, CausalLM(self.placement, tokens).fitted(model)

    @contextmanager
    def open_run(
        self,
        folder: RunFolder,
        command: str,
        inputs: dict[str, str],
        given: Sequence[object],
        free: Sequence[str] = (),
    ) -> Iterator[Paths]:
        """Begin or resume a run on this model. `given` are the command's other paths, which are not stored.

        The settings in `free` may differ when the command is run again on its folder.
        """
        settings = self._settings.model_dump(mode="json") | {"max_length": self.max_length}
        requested = self._settings.model_dump(
            mode="json", exclude={*FREE_TO_CHANGE, *free}, exclude_defaults=True
        )
        digests = {"model": self.source.digest, "tokenizer": tokenizer_digest(self.source.tokenizer)}
        paths = Paths([*self.source.names, *given, *named_in(settings)])
        with open_run(folder, command, requested, settings, inputs | digests, paths):
            yield paths
