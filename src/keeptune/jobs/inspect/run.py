"""`keeptune inspect`: layer by layer, what a fine-tune changed and where it stored what it learned."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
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
from keeptune.models.migration import with_towers_of
from keeptune.models.objectives import TokenObjective
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import BUILTIN_PREFIX, Fault
from keeptune.setup import defaults
from keeptune.setup.faults import adapter_faults, shared_tokenizer
from keeptune.setup.rows import objective_for, read_probes, require_known_tokens
from keeptune.setup.run import guarded, open_run
from keeptune.setup.settings import Config, DataSettings, build
from keeptune.setup.sources import ProbeFile, open_data

# Fewer than `check` reads, since the probe is scored again for every layer.
_PROBE_TOKENS_ON_CPU, _PROBE_TOKENS_ON_GPU = 2048, 16384
_LENGTH_ON_CPU, _LENGTH_ON_GPU = 256, 512
_ARCHITECTURE = "model_type", "num_hidden_layers", "hidden_size", "num_attention_heads"
_NO_DATA = (
    "With no --data the built-in prose was read, so the revert figures are about general text, and "
    "not about where the domain is stored. For that, give held-out rows of the domain with --data."
)


class InspectSettings(DataSettings):
    probe_tokens: int | None = Field(None, ge=1)
    device: Literal["cpu", "cuda", "mps"] | None = None
    micro_batch_tokens: int | None = Field(None, ge=1)


@dataclass(frozen=True)
class _Plan:
    """What is settled and checked before any weights are read."""

    before: ModelSource
    after: ModelSource
    data: Reader | None
    probe: Probe
    objective: TokenObjective
    chosen: dict[str, Any]  # the settings that have automatic values
    faults: list[Fault]
    warnings: progress.Warnings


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
    arguments = dict(locals())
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
        plan = _make_plan(old, new, reader, settings)
        if folder is None:
            return _measure(plan)

        digests = {"data": reader.digest()} if reader else {}
        for side, source in ("before", old), ("after", new):
            digests[f"model {side}"] = source.digest
            digests[f"tokenizer {side}"] = tokenizer_digest(source.tokenizer)
        resolved = settings.model_dump(mode="json") | plan.chosen
        paths = Paths([*old.names, *new.names, data, *named_in(resolved)])
        with open_run(folder, COMMAND, settings.identity(), resolved, digests, paths):
            if not folder.finished:
                result = paths.out_of(_measure(plan))
                folder.store(result, render_inspection(result))
            return folder.inspection()


def _make_plan(old: ModelSource, new: ModelSource, data: Reader | None, settings: InspectSettings) -> _Plan:
    _require_inspectable(old, new)
    tokenizer, faults = shared_tokenizer(old, new)
    # In bf16, rounding would outweigh a small update and the change that it makes.
    placement = choose_placement(settings.device, "fp32")
    on_cpu = placement.device.type == "cpu"
    shorter = min(old, new, key=lambda source: source.context_length)
    usual = min(_LENGTH_ON_CPU if on_cpu else _LENGTH_ON_GPU, shorter.context_length)
    length = defaults.max_length(settings.max_length or usual, shorter, placement)
    tokens = settings.probe_tokens or (_PROBE_TOKENS_ON_CPU if on_cpu else _PROBE_TOKENS_ON_GPU)
    encoder, warnings = Encoder(tokenizer, settings.system, settings.prompt_separator), progress.Warnings()
    if data:
        (probe,) = read_probes([ProbeFile("data", "learn", data)], encoder, length, tokens, warnings)
    else:
        with builtin_rows("prose") as prose:
            probe = file_probe(BUILTIN_PREFIX + "prose", "keep", prose, encoder, length, tokens)
    for source in old, new:
        require_known_tokens(tokens_of([probe]), encoder, source)
    objective = objective_for(encoder, placement, settings.micro_batch_tokens)
    chosen = {"max_length": length, "probe_tokens": tokens, "device": placement.device.type}
    return _Plan(old, new, data, probe, objective, chosen, faults + adapter_faults(old, new), warnings)


def _measure(plan: _Plan) -> InspectResult:
    after, before = (one.load(plan.objective.placement, merge=True) for one in (plan.after, plan.before))
    after = with_towers_of(before, after)
    found = inspect_pair(before, after, plan.objective.fitted(after), plan.probe)
    return InspectResult(
        **found.model_dump(exclude={"notes"}),
        notes=found.notes if plan.data else [_NO_DATA, *found.notes],
        before=plan.before.address,
        after=plan.after.address,
        data=plan.data.name if plan.data else None,
        items=len(plan.probe.items),
        tokens=sum(sum(part.trained) for item in plan.probe.items for part in item.parts),
        faults=plan.faults,
        warnings=plan.warnings,
    )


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
