"""`keeptune inspect`: layer by layer, what a fine-tune changed and where it stored what it learned."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder, tokenizer_digest
from keeptune.inputs.reader import Reader, Source
from keeptune.jobs.inspect.layers import inspect_pair
from keeptune.jobs.inspect.records import COMMAND, InspectionFolder, InspectResult
from keeptune.jobs.inspect.report import render_inspection
from keeptune.measure.probes import Probe, builtin_rows, file_probe, tokens_of
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import BUILTIN_PREFIX, Manifest
from keeptune.setup import defaults
from keeptune.setup.checks import read_probes, require_known_tokens
from keeptune.setup.encoding import objective_for
from keeptune.setup.faults import adapter_faults
from keeptune.setup.run import guarded, versions
from keeptune.setup.settings import CheckSettings, Config, DataSettings, build
from keeptune.setup.sources import ProbeFile, open_data
from keeptune.setup.tokenizers import shared_tokenizer

# Fewer than `check` reads, since the probe is scored again for every layer.
_PROBE_TOKENS_ON_CPU, _PROBE_TOKENS_ON_GPU = 2048, 16384
_LENGTH_ON_CPU, _LENGTH_ON_GPU = 256, 512
_ARCHITECTURE = "model_type", "num_hidden_layers", "hidden_size", "num_attention_heads"


class InspectSettings(DataSettings):
    probe_tokens: int | None = Field(None, ge=1)
    device: Literal["cpu", "cuda", "mps"] | None = None
    micro_batch_tokens: int | None = Field(None, ge=1)

    def identity(self) -> dict[str, Any]:
        return CheckSettings(**self.model_dump()).identity()


def inspect(
    before: ModelLike,
    after: ModelLike,
    *,
    data: Source | None = None,
    out: str | os.PathLike[str] | None = None,
    probe_tokens: int | None = None,
    max_length: int | None = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> InspectResult:
    """Compare `after` with `before` on `data`, or else on the built-in prose. With `out`, also write a page.

    The arguments are the command's flags. Loaded models are left as they are.
    """
    arguments = {key: value for key, value in locals().items() if key in InspectSettings.model_fields}
    with guarded():
        settings = build(InspectSettings, config, arguments)
        if data is None and (settings.columns or settings.encoding or settings.system is not None):
            raise InputError("--column, --encoding and --system apply to --data. Give it, or leave them out.")
        folder = None if out is None else InspectionFolder(out)
        if folder:
            folder.require_ours_or_empty()
        reader = None if data is None else open_data(data, settings)
        old = ModelSource(before, settings.trust_remote_code, tokenizer)
        new = ModelSource(after, settings.trust_remote_code, tokenizer, base=old)
        _require_inspectable(old, new)
        shared, faults = shared_tokenizer(old, new)
        # In bf16, rounding would outweigh a small update and the change that it makes.
        placement = choose_placement(settings.device, "fp32")
        on_cpu = placement.device.type == "cpu"
        shorter = min(old, new, key=lambda source: source.context_length)
        usual = min(_LENGTH_ON_CPU if on_cpu else _LENGTH_ON_GPU, shorter.context_length)
        length = defaults.max_length(settings.max_length or usual, shorter, placement)
        tokens = settings.probe_tokens or (_PROBE_TOKENS_ON_CPU if on_cpu else _PROBE_TOKENS_ON_GPU)
        warnings = progress.Warnings()
        encoder = Encoder(shared, settings.system, settings.prompt_separator)
        probe = _probe(reader, encoder, length, tokens, warnings)
        for source in old, new:
            require_known_tokens(tokens_of([probe]), encoder, source)
        objective = objective_for(
            encoder, placement, settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
        )

        def measure() -> InspectResult:
            tuned, base = new.load(placement, merge=True), old.load(placement, merge=True)
            found = inspect_pair(base, tuned, objective.fitted(tuned), probe)
            return InspectResult(
                **found.model_dump(exclude={"notes"}),
                notes=[*_data_notes(reader), *found.notes],
                before=old.address,
                after=new.address,
                data=reader.name if reader else None,
                items=len(probe.items),
                tokens=sum(sum(part.trained) for item in probe.items for part in item.parts),
                faults=[*faults, *adapter_faults(old, new)],
                warnings=warnings,
            )

        if folder is None:
            return measure()
        chosen = {"max_length": length, "probe_tokens": tokens, "device": placement.device.type}
        digests = {"data": reader.digest()} if reader else {}
        for side, source in ("before", old), ("after", new):
            digests[f"model {side}"] = source.digest
            digests[f"tokenizer {side}"] = tokenizer_digest(source.tokenizer)
        manifest = Manifest(
            command=COMMAND,
            requested=settings.identity(),
            settings=settings.model_dump(mode="json") | chosen,
            inputs=digests,
            versions=versions(),
        )
        paths = Paths([*old.names, *new.names, data, *named_in(settings.model_dump())])
        with folder.claimed(paths.manifest_for(folder, manifest)):
            if not folder.finished:
                result = paths.out_of(measure())
                folder.store(result, render_inspection(result))
            return folder.inspection()


def _require_inspectable(before: ModelSource, after: ModelSource) -> None:
    """From the configurations, before any weights are read."""
    for source in before, after:
        if source.labels:
            raise InputError(
                f"{source.name} is a classifier, and inspect reads causal language models only. "
                "Compare classifiers with `keeptune check`."
            )
        if getattr(source.config, "quantization_config", None):
            raise InputError(
                f"{source.name} is quantised, so its update cannot be read. Give the unquantised model."
            )
    for key in _ARCHITECTURE:
        old, new = (getattr(source.config.get_text_config(), key, None) for source in (before, after))
        if old != new:
            raise InputError(
                f"{before.name} and {after.name} have different architectures: {key} is {old} and {new}. "
                "Give the model that the second was tuned from, or compare them with `keeptune check`."
            )


def _probe(
    reader: Reader | None, encoder: Encoder, length: int, tokens: int, warnings: progress.Warnings
) -> Probe:
    if reader:
        return read_probes([ProbeFile("data", "learn", reader)], encoder, length, tokens, warnings)[0]
    with builtin_rows("prose") as prose:
        return file_probe(BUILTIN_PREFIX + "prose", "keep", prose, encoder, length, tokens)


def _data_notes(reader: Reader | None) -> list[str]:
    general = (
        "With no --data the built-in prose was read, so the revert figures are about general text, and "
        "not about where the domain is stored. For that, give held-out rows of the domain with --data."
    )
    return [] if reader else [general]
