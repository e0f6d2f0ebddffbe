"""What the `facts` commands share: their common settings, and reading facts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder, tokenizer_digest
from keeptune.inputs.facts import Fact, fact_of
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.inputs.rows import Row, Skipped
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import unsharded_placement
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.records import Manifest
from keeptune.setup import defaults
from keeptune.setup.checks import warn_of_rows
from keeptune.setup.run import versions
from keeptune.setup.settings import FREE_TO_CHANGE, Config, S, build, read_config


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


def settings_of(
    kind: type[S], config: Config, arguments: Mapping[str, Any], published: Mapping[str, Any] | None = None
) -> S:
    """Arguments win over the config, and the config over the preset."""
    given = {key: value for key, value in arguments.items() if key in kind.model_fields and value is not None}
    preset = arguments.get("preset")
    if preset is None or published is None:
        return build(kind, config, given)
    if preset != "published":
        raise InputError(f"There is no preset {preset!r}. The only one is published.")
    own = read_config(config)
    return build(kind, config, {key: value for key, value in published.items() if key not in own} | given)


@dataclass(frozen=True)
class FactFile:
    name: str
    digest: str
    facts: list[Fact]


def open_facts(source: Source, settings: FactSettings, strict: bool = True) -> Reader:
    return Reader(source, ReadOptions(settings.columns, None, settings.encoding, strict, facts=True))


def read_facts(
    source: Source,
    settings: FactSettings,
    warnings: progress.Warnings,
    stated: bool = False,
    strict: bool = True,
) -> FactFile:
    """With `stated`, only those whose document gives the answer. Unless `strict`, files share `--column`."""
    reader = open_facts(source, settings, strict)
    facts, skipped = list[Fact](), list[Skipped]()
    for row in reader:
        if not isinstance(row, Row):
            skipped.append(row)
        elif (fact := fact_of(row.content)) is None:
            raise InputError(
                f"{row.file}, line {row.line}: these are not facts ({reader.detected}). A fact has "
                "the columns subject, relation and object, or document, question and answer."
            )
        elif stated and not fact.document:
            reason = "it has no document; add one, or name its column with --column document=NAME"
            skipped.append(Skipped(row.file, row.line, reason))
        elif stated and not fact.span_in(fact.document):
            reason = (
                "its answer is not in its document; write it as the document does, or add that to aliases"
            )
            skipped.append(Skipped(row.file, row.line, reason))
        else:
            facts.append(fact)
    for note in reader.notes:
        warnings.add(note)
    if not facts:
        raise InputError(f"{reader.name} has no usable fact. Line {skipped[0].line}: {skipped[0].reason}.")
    warn_of_rows(skipped, "cannot be used", reader.name, warnings)
    return FactFile(reader.name, reader.digest(), facts)


class Learner:
    """A language model, opened but not loaded."""

    def __init__(self, source: ModelSource, settings: FactSettings, length: int | None = None) -> None:
        if source.labels:
            raise InputError(f"{source.name} is a classifier. Facts need a causal language model.")
        self.source, self._settings = source, settings
        self.placement = unsharded_placement(settings.device, settings.precision)
        self.encoder = Encoder(source.tokenizer)
        usual = length and min(length, source.context_length)
        self.max_length = defaults.max_length(settings.max_length or usual, source, self.placement)

    def load(self, dtype: Any = None) -> tuple[Any, CausalLM]:
        model = self.source.load(self.placement, dtype, merge=True)
        tokens = self._settings.micro_batch_tokens or defaults.micro_batch_tokens(self.placement)
        return model, CausalLM(self.placement, tokens).fitted(model)

    def manifest(self, command: str, inputs: Mapping[str, str], free: Sequence[str] = ()) -> Manifest:
        """The settings in `free` may differ when the command is run again on its folder."""
        settings = self._settings
        return Manifest(
            command=command,
            requested=settings.model_dump(
                mode="json", exclude={*FREE_TO_CHANGE, *free}, exclude_defaults=True
            ),
            settings=settings.model_dump(mode="json") | {"max_length": self.max_length},
            inputs={
                **inputs,
                "model": self.source.digest,
                "tokenizer": tokenizer_digest(self.source.tokenizer),
            },
            versions=versions(),
        )


def open_learner(
    model: ModelLike, tokenizer: Any, settings: FactSettings, length: int | None = None
) -> Learner:
    return Learner(ModelSource(model, settings.trust_remote_code, tokenizer), settings, length)
