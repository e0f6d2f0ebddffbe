"""Differences between two checkpoints that are not forgetting, and can pass for it or hide it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from keeptune.errors import InputError, listed
from keeptune.measure.probes import Probe
from keeptune.measure.scoring import Scores, score
from keeptune.models.modes import twin
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.progress import Warnings
from keeptune.runs.records import Fault

_SAMPLE = "The 12 quick\tfoxes, naïve or not:\n    def f(x): return x**2  # 東京"
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
_ROUNDING_TOKENS = 1024


def shared_tokenizer(base: ModelSource, tuned: ModelSource) -> tuple[Any, list[Fault]]:
    """Both models must score the same tokens, or their losses cannot be compared."""
    old, new = base.tokenizer, tuned.tokenizer
    old_ids, new_ids = old.get_vocab(), new.get_vocab()
    if moved := sorted(token for token, index in old_ids.items() if new_ids.get(token) != index):
        # Renaming a few reserved tokens is common, and harmless to ordinary text.
        reserved = {token.content for token in old.added_tokens_decoder.values()}
        if not reserved.issuperset(moved):
            raise InputError(
                f"{tuned.name} has another tokenizer than {base.name}: {len(moved):,} tokens differ, so "
                "their losses cannot be compared. This is a broken pipeline, not forgetting. Give the model "
                "that it was tuned from, or save the right tokenizer with it."
            )
    faults = []
    differences = {
        f"adds or renames tokens ({listed(sorted(new_ids.keys() - old_ids.keys()))})": old_ids != new_ids,
        "encodes the same text differently": old(_SAMPLE)["input_ids"] != new(_SAMPLE)["input_ids"],
        f"ends texts with {new.eos_token}, not {old.eos_token}": old.eos_token != new.eos_token,
    }
    if found := [what for what, differs in differences.items() if differs]:
        message = (
            f"The tuned model's tokenizer {' and '.join(found)}. Both models were scored with the base's."
        )
        faults.append(Fault(kind="tokenizer", message=message))
    if old.chat_template == new.chat_template:
        return old, faults
    if not old.chat_template and not faults:
        message = "Only the tuned model has a chat template. Both models were scored with it."
        return new, [Fault(kind="template", message=message)]
    change = (
        "another" if old.chat_template and new.chat_template else "a" if new.chat_template else "lost its"
    )
    message = (
        f"The tuned model has {change} chat template. Both models were scored as the base renders "
        "conversations, so a rise on them may come from the template. Save the one that it was trained with."
    )
    return old, [*faults, Fault(kind="template", message=message)]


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
