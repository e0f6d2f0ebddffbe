"""Differences between two checkpoints that are not forgetting, and can pass for it or hide it.

They are in the adapter, the precision, the tokenizer or the chat template. The last two also decide which
tokenizer each model is measured with.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch

from keeptune import hub
from keeptune.errors import InputError, listed
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, LabelEncoder
from keeptune.measure.probes import Probe
from keeptune.measure.rules import offered_tool
from keeptune.measure.scoring import Scores, score
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.progress import Warnings
from keeptune.runs.records import Fault

_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
_ROUNDING_TOKENS = 1024
_SAMPLE = "The 12 quick\tfoxes, naïve or not:\n    def f(x): return x**2  # 東京"
_PROMPT, _MARKER = "keeptuneprompt", "keeptunesign"
_ASKED = [{"role": "user", "content": _PROMPT}]
# What a template must show the model: each with turns and tools that hold the marker there.
_SHOWN: dict[str, tuple[list[dict[str, str]], Any]] = {
    "the user's turn": ([{"role": "user", "content": _MARKER}], None),
    "system turns": ([{"role": "system", "content": _MARKER}, *_ASKED], None),
    "earlier turns": (
        [{"role": "user", "content": _MARKER}, {"role": "assistant", "content": "?"}, *_ASKED],
        None,
    ),
    "earlier answers": ([*_ASKED, {"role": "assistant", "content": _MARKER}, *_ASKED], None),
    "tools": (_ASKED, offered_tool(_MARKER, "A tool.", ["key"])),
}
_GENERATION_PROMPT = "the cue for an answer"


def adapter_faults(base: ModelSource, tuned: ModelSource) -> list[Fault]:
    named = (tuned.adapter or {}).get("base_model_name_or_path")
    if not named:
        return []
    # A folder from another machine, or a hub id against a local copy, can only be compared by name.
    if Path(named).is_dir() and Path(base.location).is_dir():
        same = Path(named).samefile(base.location)
    else:
        (wanted, revision), (given, branch) = hub.split(named), hub.split(base.location)
        same = Path(wanted).name in (Path(base.name).name, Path(given).name)
        if revision and (commit := hub.commits().get(base.location)):
            same &= revision == (branch or "main") or commit.startswith(revision)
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
    """Where the tuned model is coarser, measure what rounding alone does. That rounds `model`, the base."""
    old, new = base.stored_dtype, tuned.stored_dtype
    if old == new:
        return []
    message = f"The two differ in precision: the base is stored in {old} and the tuned model in {new}."
    if old not in _MANTISSA_BITS or new not in _MANTISSA_BITS:
        message += " Part of the change comes from that; compare models of one precision to see the rest."
    elif base.four_bit:
        return []  # beside four bits, that is nothing
    elif _MANTISSA_BITS[new] > _MANTISSA_BITS[old]:
        warnings.add(f"{message} That loses nothing, and does not affect the figures.")
        return []
    else:
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.to(getattr(torch, new)).to(weight.dtype)
        probe = next((probe for probe in probes if probe.role == "keep"), probes[0]).head(_ROUNDING_TOKENS)
        pairs = list(zip(before[probe.name], score(model, objective, [probe])[probe.name], strict=False))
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


def shared_tokenizer(base: ModelSource, tuned: ModelSource) -> tuple[Any, list[Fault]]:
    """The tokenizer that the base is measured with, and how the tuned model's differs."""
    old, new = base.tokenizer, tuned.tokenizer
    faults = _tokenizer_faults(base, tuned)
    if old.chat_template == new.chat_template or base.labels:
        return old, faults

    def found(message: str, harmful: bool = False) -> list[Fault]:
        return [*faults, Fault(kind="template", message=message, harmful=harmful)]

    cure = "Save the one that it was trained with."
    if not new.chat_template:
        return old, found(f"The tuned model has lost its chat template. {cure}", harmful=True)
    try:
        own = Encoder(new)
    except InputError as error:
        cause = str(error).rsplit(";", 1)[0]  # its own cure is for a row
        return old, found(f"The tuned model's chat template is broken. {cause}. {cure}", harmful=True)
    usual = Encoder(old)
    needed = _shown(usual) if usual.template else {"the user's turn"}
    if lost := sorted(needed - _shown(own)):
        message = f"The tuned model's chat template leaves out {' and '.join(lost)}. {cure}"
        return old, found(message, harmful=True)
    # What is meant to differ is given to both models, so that the figures show the weights alone.
    if not usual.template and old.get_vocab() == new.get_vocab():
        message = "Only the tuned model has a chat template. Both models were scored with it."
    elif usual.template and _adds_system_prompt(usual, own):
        message = "The tuned model's chat template has its own system prompt. Both models were given it."
    else:
        return old, found(f"The tuned model has {'another' if usual.template else 'a'} chat template.")
    return _with_template(old, new.chat_template), found(message)


def own_encoder(encoder: Encoder, tokenizer: Any) -> Encoder | None:
    """Like the base's `encoder`, with the tuned model's `tokenizer`. None where that changes nothing."""
    if tokenizer is encoder.tokenizer:
        return None
    own: Encoder | None = None
    if isinstance(encoder, LabelEncoder):
        own = LabelEncoder(tokenizer, encoder.labels, encoder.max_length)
    elif tokenizer.chat_template:
        with suppress(InputError):
            own = Encoder(tokenizer, encoder.system, encoder.separator)
    if own is None:
        # A lost or broken template is a fault already. With the base's, the rest can still be measured.
        restored = _with_template(tokenizer, encoder.tokenizer.chat_template)
        own = Encoder(restored, encoder.system, encoder.separator)
    return None if own.fingerprint() == encoder.fingerprint() else own


def _tokenizer_faults(base: ModelSource, tuned: ModelSource) -> list[Fault]:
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
    differences = {
        f"adds or renames tokens ({listed(sorted(new_ids.keys() - old_ids.keys()))})": old_ids != new_ids,
        "encodes the same text differently": old(_SAMPLE)["input_ids"] != new(_SAMPLE)["input_ids"],
        f"ends texts with {new.eos_token}, not {old.eos_token}": old.eos_token != new.eos_token,
    }
    found = " and ".join(what for what, differs in differences.items() if differs)
    return [Fault(kind="tokenizer", message=f"The tuned model's tokenizer {found}.")] if found else []


def _with_template(tokenizer: Any, template: Any) -> Any:
    other = copy.copy(tokenizer)
    other.chat_template = template
    return other


def _shown(encoder: Encoder) -> set[str]:
    template, shown = encoder.template, set()
    assert template
    for what, (turns, tools) in _SHOWN.items():
        with suppress(UnusableRow):
            shown |= {what} if _MARKER in template.apply(turns, tools, ask=True) else set()
    with suppress(UnusableRow):
        # Some templates need no cue, since an answer follows the user's turn at once.
        answered = template.apply([*_ASKED, {"role": "assistant", "content": _MARKER}]).partition(_MARKER)[0]
        asked = template.apply(_ASKED, ask=True)
        shown |= (
            {_GENERATION_PROMPT}
            if asked != template.apply(_ASKED) or asked.strip() == answered.strip()
            else set()
        )
    return shown


def _adds_system_prompt(usual: Encoder, own: Encoder) -> bool:
    """Whether the templates differ only in the words of a system turn, or in words before the prompt."""
    old, new = usual.question(_PROMPT), own.question(_PROMPT)
    if old.partition(_PROMPT)[2] != new.partition(_PROMPT)[2]:
        return False
    with suppress(UnusableRow):
        before, found, after = usual.rendering(_MARKER, usual.separator).question(_PROMPT).partition(_MARKER)
        if found and old != new and new.startswith(before) and new.endswith(after):
            return True
    start = len(commonprefix([old, new]))
    return new.endswith(old[start:]) and len(new[start : len(new) - len(old[start:])].split()) > 2
