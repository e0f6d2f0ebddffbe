"""Every automatic choice of `tune`. Only LoRA and the room for very long rows depend on free memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn
from transformers.pytorch_utils import Conv1D

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.examples import Examples, Weighted
from keeptune.measure.probes import FEWEST_ITEMS
from keeptune.methods.observers import FEWEST_ROWS
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource
from keeptune.setup.memory import GIB, Footprint
from keeptune.setup.settings import TuneSettings
from keeptune.train.method import Method

_FEWEST_PROBE_TOKENS = 4096
_MOST_PROBE_TOKENS = 65536
LORA_RANK = 16
BETA = 0.1
_DPO_STEPS = 20  # a longer run gets a lower learning rate
_UNPROTECTED_DPO = 0.5  # of the learning rate
_SHORT_RUN = 80  # steps
_SMALL_BATCH = 8  # rows
_USUAL_ROWS = 0.9  # the share that is not counted as long


def max_length(
    given: int | None, source: ModelSource, placement: Placement, corpus: Corpus | None = None
) -> int:
    """Documents lose nothing by being cut into windows. Other rows do, so they all get room."""
    if given:
        if given > source.context_length:
            raise InputError(
                f"{source.name} reads at most {source.context_length} tokens. Lower --max-length."
            )
        return given
    if corpus is None or source.labels:
        return min(2 * _windows(placement)[0], source.context_length)
    return _window_for(_needed(corpus).max(initial=0), source, placement)


def longest_window(placement: Placement) -> int:
    return _windows(placement)[1]


def _windows(placement: Placement) -> tuple[int, int]:
    """The shortest and the longest."""
    return (256, 2048) if placement.device.type == "cpu" else (1024, 8192)


def _window_for(row: int, source: ModelSource, placement: Placement) -> int:
    least, most = _windows(placement)
    return min(2 ** math.ceil(math.log2(max(least, row))), most, source.context_length)


def _needed(corpus: Corpus) -> np.ndarray:
    """The length that each row needs to be whole. A document needs none."""
    return np.where(corpus.rows["document"], 0, corpus.rows["last_target"] + 1)


def _usual_row(corpus: Corpus) -> int:
    return int(np.quantile(_needed(corpus), _USUAL_ROWS, method="lower")) if len(corpus) else 0


def lengths(
    settings: TuneSettings, source: ModelSource, corpus: Corpus, need: Footprint, warnings: progress.Warnings
) -> tuple[int, int]:
    """The most tokens in a row, and in a window of a document.

    Long rows get all the room that the model's context and the smallest plan have. Windows stay as they are.
    """
    most = max_length(settings.max_length, source, need.placement, corpus)
    if settings.max_length or source.labels:
        return most, min(settings.window or most, most)
    window = settings.window or _window_for(_usual_row(corpus), source, need.placement)
    window = min(window, source.context_length)
    needed, most = _needed(corpus), max(most, window)
    if (wanted := min(int(needed.max(initial=0)), source.context_length)) <= most:
        return most, window
    sides = 2 if corpus.pairs else 1
    need = replace(
        for_rows(need, settings, corpus, window), lora=LORA_RANK if settings.lora is None else settings.lora
    )
    need = need.recomputing(settings.gradient_checkpointing is None)
    room = need.most_tokens(need.placement.free_bytes(), sides * wanted) // sides
    # A row whose answer would begin too late gains nothing by it.
    most = int(np.minimum(needed, room)[corpus.rows["first_target"] < room].max(initial=most))
    if max(room, most) < wanted:
        cure = "use a device with more memory" if need.lora else "try --lora 16"
        warnings.add(
            f"Memory is too short for rows of over {max(room, most):,} tokens, and {corpus.name} has some. "
            f"Split them, or {cure}."
        )
    return most, window


def for_rows(need: Footprint, settings: TuneSettings, corpus: Corpus, window: int) -> Footprint:
    """With what the data says of the logits. Those of a long prompt are never computed."""
    longest = max(longest_window(need.placement), window)
    usual = max(longest * (2 if corpus.pairs else 1), settings.micro_batch_tokens or 0)
    targets = max([usual, *map(corpus.targets, np.flatnonzero(_needed(corpus) > longest).tolist())])
    return replace(need, targets=targets, whole_logits=need.whole_logits or bool(corpus.pairs))


def usual_examples(examples: Weighted, repeats: Mapping[str, float]) -> Examples:
    """As if no row were long. The sizes of batches, replay and probes follow from these."""
    length = max(examples.window, _usual_row(examples.corpus))
    if length >= examples.max_length:
        return examples
    return Weighted(examples.corpus, length, repeats, window=examples.window)


def micro_batch_tokens(placement: Placement) -> int:
    return 512 if placement.device.type == "cpu" else 2048


def batch_size(examples: Examples, placement: Placement) -> int:
    """About a fixed number of tokens a step, but small data must still give enough steps."""
    wanted = (768 if placement.device.type == "cpu" else 8192) * len(examples) / examples.tokens
    return int(max(min(4, len(examples)), min(wanted, len(examples) // 32, 64)))


def steps(settings: TuneSettings, examples: Examples, size: int) -> int:
    per_epoch = math.ceil(len(examples) / size)
    if settings.steps or settings.epochs:
        return settings.steps or math.ceil(round((settings.epochs or 0) * per_epoch, 6))
    # One epoch; up to three where that is few steps.
    return per_epoch * min(3, math.ceil(100 / per_epoch))


def stops_early(settings: TuneSettings, examples: int, epochs: float) -> bool:
    """Validation rows are set aside from the data, and are trained on in a last epoch."""
    possible = examples >= FEWEST_ROWS and epochs >= 2
    if settings.early_stopping is None:
        return possible and not (settings.steps or settings.epochs)
    if settings.early_stopping and not possible:
        cure = "Raise --epochs" if examples >= FEWEST_ROWS else "Add rows"
        raise InputError(
            f"--early-stopping needs at least {FEWEST_ROWS} rows and 2 epochs, and this run has {examples:,} "
            f"and {epochs:.2g}. {cure}, or leave it out."
        )
    return settings.early_stopping


def distilling_steps(tuning_steps: int) -> int:
    """A repair starts with most of the learning in place."""
    return min(tuning_steps, max(60, tuning_steps // 4), 200)


def probe_tokens(training_tokens: float, max_length: int) -> int:
    """A scored token costs a quarter of a trained one, and about four probes are scored twice."""
    return enough_probe_tokens(
        int(min(_MOST_PROBE_TOKENS, max(_FEWEST_PROBE_TOKENS, training_tokens / 20))), max_length
    )


def enough_probe_tokens(probe_tokens: int, max_length: int) -> int:
    """Long rows must not fill a probe before it has enough of them for an interval."""
    return max(probe_tokens, (FEWEST_ITEMS + 2) * max_length)


def learning_rate(source: ModelSource, lora: int) -> float:
    """Adam's best learning rate is inversely proportional to the width, and ten times higher for LoRA."""
    width = getattr(source.config.get_text_config(), "hidden_size", 1024)
    # A classifier's step has a target a row, not a token, and so far more noise.
    full = min(1e-3, (0.025 if source.labels else 0.08) / width)
    return float(f"{min(1e-3, 10 * full) if lora else full:.1e}")


def dpo_learning_rate(source: ModelSource, lora: int, steps: int, methods: Sequence[Method]) -> float:
    """DPO holds up neither answer, so they drift with the sum of the squared rates. That sum is capped."""
    share = min(1, math.sqrt(_DPO_STEPS / steps))
    if not any(method.steerable for method in methods):
        share *= _UNPROTECTED_DPO
    return float(f"{share * learning_rate(source, lora):.1e}")


def short_run_lr(lr: float, steps: int, lora: int) -> float:
    """A higher learning rate for a short run on labels or JSON, which would learn only their form."""
    more = min(1, max(0, _SHORT_RUN / steps - 1))
    # An adapter's update is a product that starts at zero, so its first steps move the model little.
    return float(f"{lr * (1 + 2 * more):.1e}") if lora else raised_lr(lr, 1 + more)


def large_batch_factor(steps: int, rows: int) -> float:
    """A gradient's noise falls with the square root of its rows, so such a run can take longer steps."""
    return min(2, math.sqrt(rows / _SMALL_BATCH)) * min(1, _SHORT_RUN / steps)


def raised_lr(lr: float, factor: float) -> float:
    return max(lr, float(f"{min(1e-3, lr * factor):.1e}"))


def footprint(
    settings: TuneSettings,
    source: ModelSource,
    placement: Placement,
    teachers: float,
    methods: Sequence[Method] = (),
) -> Footprint:
    return Footprint(
        source.shell,
        placement,
        lora_options=lora_options(settings, source.shell),
        teachers=teachers,
        copies=sum(method.copies for method in methods),
        merges=any(method.merges for method in methods),
        whole_logits=any(type(method).scale_losses is not Method.scale_losses for method in methods),
        soft_targets=any(method.needs_reference for method in methods),
        four_bit=settings.four_bit,
        checkpointing=bool(settings.gradient_checkpointing),
    )


def lora(settings: TuneSettings, full: Footprint, tokens: int, free: int, flag: str = "--lora") -> int:
    """Full fine-tuning if it fits in the memory that is `free` now."""
    if settings.lora is not None:
        return settings.lora
    if settings.needs_lora:
        return LORA_RANK
    need = f"Full fine-tuning needs about {full.total(tokens) / GIB:.1f} GiB and {free / GIB:.1f} GiB is free"
    if full.fits(tokens, free):
        progress.note(f"{need}, so all weights are trained ({flag} 16 for LoRA).")
        return 0
    progress.note(f"{need}, so LoRA is used ({flag} 0 for all weights).")
    return LORA_RANK


def lora_options(settings: TuneSettings, model: Any) -> dict[str, Any]:
    """For PEFT's LoraConfig, which passes over a misspelt layer as long as another one matches."""
    options = settings.model_dump(include={"lora_alpha", "lora_dropout"}, exclude_none=True)
    if (targets := settings.lora_target_modules) in (None, ["all-linear"]):
        return options
    inner = {*model.base_model.modules()}  # without the head
    layers = [
        name for name, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D) and one in inner
    ]
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = listed(list(dict.fromkeys(name.rpartition(".")[2] for name in layers)), None)
            raise InputError(
                f"--lora-target-modules: LoRA cannot adapt {target!r} here. Choose from {known}."
            )
    return options | {"target_modules": targets, "target_parameters": None}


def fit_micro_batch(
    settings: TuneSettings, need: Footprint, row: int, most: int, free: int
) -> tuple[Footprint, int]:
    """`need`, recomputing if it must, and the tokens of a micro-batch. Says what that will need."""
    least = max(row, settings.micro_batch_tokens or 0)
    need, tokens = need.fitted(free, least, most, settings.gradient_checkpointing is None)
    tokens = settings.micro_batch_tokens or tokens
    total = need.total(max(tokens, row))
    each = " to each process" if need.placement.processes > 1 else ""
    estimate = f"{total / GIB:.1f} GiB of the {free / GIB:.1f} that are free{each}"
    if total > free:
        cure = "Try a lower --max-length, or more GPUs with --fsdp."
        if not need.lora:
            cure = "Try --lora 16, or more GPUs with --fsdp."
        elif not need.placement.fsdp and replace(need, four_bit=True).total(max(tokens, row)) <= free:
            cure = "With --4bit it would fit."
        progress.warn(f"Training may not fit: it needs about {estimate}. {cure}")
    else:
        recomputed = ", with activations recomputed" * need.checkpointing
        progress.note(f"Estimated memory: {estimate}, for {tokens:,} tokens at a time{recomputed}.")
    return need, tokens
