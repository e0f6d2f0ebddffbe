"""The inputs of a run that trains, and the hashes that tell them from others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from keeptune.inputs.encode import tokenizer_digest
from keeptune.inputs.reader import Reader, Source
from keeptune.jobs.prompts import Prompts
from keeptune.jobs.sources import ProbeFile
from keeptune.models.source import ModelSource
from keeptune.seeds import short_hash


@dataclass(frozen=True)
class Inputs:
    """What a run reads. Opening them is cheap, and fails at once for a missing file."""

    model: ModelSource
    data: Reader
    probes: list[ProbeFile]
    method_files: dict[str, Reader]
    prompts: Prompts | None = None
    broken: ModelSource | None = None  # the fine-tune of `model` that is to be repaired
    earlier: Sequence[Source] = ()  # the data of earlier stages, in case their rows are lost

    def names(self) -> list[str]:
        """Of all that was given, as messages have them."""
        readers = [reader for reader, _ in self.data.sources()]
        readers += [*(file.reader for file in self.probes), *self.method_files.values()]
        models = filter(None, [self.model, self.broken])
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
        if self.broken:
            digests["tuned model"] = self.broken.digest
        return digests | {
            "model": self.model.digest,
            "tokenizer": tokenizer_digest(self.model.tokenizer),
        }
