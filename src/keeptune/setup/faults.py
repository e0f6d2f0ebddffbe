"""Differences between two checkpoints that are not forgetting, and can pass for it or hide it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from keeptune.measure.probes import Probe
from keeptune.measure.scoring import Scores, score
from keeptune.models.modes import twin
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.progress import Warnings
from keeptune.runs.records import Fault

_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
_ROUNDING_TOKENS = 1024


def adapter_faults(base: ModelSource, tuned: ModelSource) -> list[Fault]:
    named = (tuned.adapter or {}).get("base_model_name_or_path")
    if not named:
        return []
    # A folder from another machine, or a hub id against a local copy, can only be compared by name.
    if Path(named).is_dir() and Path(base.location).is_dir():
        same = Path(named).samefile(base.location)
    else:
        same = Path(named).name in (Path(base.name).name, Path(base.location).name)
    if same:
        return []
    message = f"The adapter names {named} as its base, and was put on {base.location}."
    return [
        Fault(kind="adapter", message=f"{message} If those are different models, the figures mean nothing.")
    ]


def precision_faults(
    base: ModelSource,
    tuned: ModelSource,
    model: Any,
    objective: TokenObjective,
    probes: Sequence[Probe],
    before: Scores,
    warnings: Warnings,
) -> list[Fault]:
    """`model` is the loaded base. Where the tuned model is coarser, measure what rounding alone does."""
    old, new = base.stored_dtype, tuned.stored_dtype
    if old == new:
        return []
    message = f"The two differ in precision: the base is stored in {old} and the tuned model in {new}."
    if old not in _MANTISSA_BITS or new not in _MANTISSA_BITS:
        message += " Part of the change comes from that; compare models of one precision to see the rest."
    elif _MANTISSA_BITS[new] > _MANTISSA_BITS[old]:
        warnings.add(f"{message} That loses nothing, and does not affect the figures.")
        return []
    else:
        rounded = twin(model)
        for weight in rounded.parameters():
            weight.data = weight.data.to(getattr(torch, new)).to(weight.dtype)
        probe = next((probe for probe in probes if probe.role == "keep"), probes[0]).head(_ROUNDING_TOKENS)
        pairs = list(zip(before[probe.name], score(rounded, objective, [probe])[probe.name], strict=False))
        change = sum(sum(b.losses) - sum(a.losses) for a, b in pairs) / sum(len(a.losses) for a, _ in pairs)
        message += (
            f" Rounding the base alone changes its loss on {probe.name} by {change:+.4f}, "
            "and rounding can erase a small update."
        )
    return [Fault(kind="precision", message=message)]


def unchanged_faults(tuned: ModelSource, before: Scores, after: Scores) -> list[Fault]:
    pairs = (pair for name in before for pair in zip(before[name], after[name], strict=True))
    if any(abs(a - b) > 1e-5 for old, new in pairs for a, b in zip(old.losses, new.losses, strict=True)):
        return []
    faults = [Fault(kind="unchanged", message="Every token scores the same under both models.")]
    if tuned.adapter or hasattr(tuned.loaded, "peft_config"):
        message = "The adapter has no effect: it was saved before training, or is switched off."
        faults.append(Fault(kind="adapter", message=message))
    return faults
