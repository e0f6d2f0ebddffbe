"""`keeptune tune --dry-run`: what a run would do, here or on GPUs that are named by their size."""

import re
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch

from keeptune import processes
from keeptune.errors import InputError
from keeptune.jobs.tune.inputs import Inputs
from keeptune.jobs.tune.job_file import with_job
from keeptune.jobs.tune.plan import make_plan, require_methods_for_pairs
from keeptune.jobs.tune.run import open_job, tune, with_shared_system
from keeptune.models.placement import Placement
from keeptune.reporting.blocks import Paragraph
from keeptune.reporting.formats import count
from keeptune.reporting.report import Report
from keeptune.runs.records import Record
from keeptune.setup.memory import GIB, SPARE
from keeptune.setup.run import guarded
from keeptune.setup.settings import TuneSettings
from keeptune.train.method import Method

_SIZE = re.compile(r"(?:([1-9]\d*) ?x ?)?(\d+(?:\.\d+)?) ?(gb|gib)?", re.IGNORECASE)


class TuneOutline(Record):
    """What `tune --dry-run` gives. Memory is in GiB on each device."""

    device: str
    processes: int
    fsdp: bool
    precision: str
    lora: int
    four_bit: bool
    parameters: int
    trained_parameters: int
    steps: int
    batch_size: int
    beta: float | None  # where training is by DPO
    max_length: int
    micro_batch_tokens: int
    gradient_checkpointing: bool
    memory: dict[str, float]  # by what it holds
    needed: float
    free: float

    def report(self) -> Report:
        fits, roomy = self.needed <= self.free, SPARE * self.needed <= self.free
        verdict = "It fits" if roomy else "It may just fit" if fits else "It does not fit"
        where = f"each of {self.processes} devices" if self.processes > 1 else "one device"
        where += f" ({self.device}, {self.precision}{', FSDP' * self.fsdp})"
        way = f"LoRA of rank {self.lora}" if self.lora else "Full fine-tuning"
        way += f"{' on a 4-bit base' * self.four_bit}: {self.trained_parameters:,} weights are trained"
        batches = f"{count(self.steps, 'step')} of {count(self.batch_size, 'pair' if self.beta else 'row')}"
        recomputed = ", with activations recomputed" * self.gradient_checkpointing
        needs = f"it needs about {self.needed:.1f} of {self.free:.1f} GiB"
        return Report(
            f"{verdict}: {needs} on {where}.",
            body=[
                Paragraph(f"{way}. The model has {self.parameters:,}.", "Weights"),
                Paragraph(
                    f"{batches} of up to {self.max_length:,} tokens{', by DPO' * bool(self.beta)}.",
                    "Training",
                ),
                Paragraph(f"{self.micro_batch_tokens:,} tokens at a time{recomputed}.", "Passes"),
                Paragraph(", ".join(f"{name} {size:.1f}" for name, size in self.memory.items()) + ".", "GiB"),
            ],
            tone="good" if roomy else "unsure" if fits else "bad",
        )


@dataclass(frozen=True)
class _Cards(Placement):
    """GPUs that this machine need not have."""

    number: int = 1
    size: int = 0

    @property
    def processes(self) -> int:
        return self.number

    def free_bytes(self) -> int:
        return self.size


def dry_run(*arguments: Any, gpu_memory: str | None = None, **options: Any) -> TuneOutline:
    """What `tune` would do with the same arguments, here or on `gpu_memory`, such as "24GB" or "8x80GB".

    It reads no weights and writes no folder, so it needs no `out`. Raises InputError.
    """
    bound = signature(tune).bind(*arguments, **options)
    bound.apply_defaults()
    with guarded(), processes.together():
        inputs, settings, methods = open_job(with_job(bound.arguments | {"out": ""}), None)
        return _outline(inputs, with_shared_system(settings, inputs, {}), methods, gpu_memory)


def _outline(inputs: Inputs, settings: TuneSettings, methods: list[Method], gpus: str | None) -> TuneOutline:
    # These two would read the weights, and so download them.
    inputs.model.digest = ""
    inputs.model.stored_dtype = str(inputs.model.config.dtype).removeprefix("torch.")
    plan = make_plan(
        inputs, settings, methods, {}, placement=None if gpus is None else _cards(gpus, settings)
    )
    require_methods_for_pairs(plan)
    need, placement, tokens = plan.memory, plan.placement, max(plan.micro_batch_tokens, plan.longest_pass)
    parts = {"weights": need.weights, "gradients and optimiser": need.optimiser}
    parts["activations and logits"] = need.working(tokens)
    return TuneOutline(
        device=placement.device.type,
        processes=placement.processes,
        fsdp=placement.fsdp,
        precision=placement.precision,
        lora=plan.lora,
        four_bit=settings.four_bit,
        parameters=plan.base.parameters,
        trained_parameters=need.trained,
        steps=plan.steps,
        batch_size=plan.batch_size,
        beta=plan.beta,
        max_length=plan.max_length,
        micro_batch_tokens=plan.micro_batch_tokens,
        gradient_checkpointing=plan.gradient_checkpointing,
        memory={name: size / GIB for name, size in parts.items()},
        needed=need.total(tokens) / GIB,
        free=placement.free_bytes() / GIB,
    )


def _cards(text: str, settings: TuneSettings) -> Placement:
    """A card that is sold as 24 GB has about 24 · 10⁹ bytes left for tensors."""
    found = _SIZE.fullmatch(str(text).strip())
    if not (found and float(found[2])):
        raise InputError(f"--gpu-memory cannot be {text!r}. Write it like 24GB, or 8x80GB for several GPUs.")
    number, unit = int(found[1] or 1), GIB if (found[3] or "").lower() == "gib" else 10**9
    if settings.fsdp and number == 1:
        raise InputError("--fsdp divides a model between GPUs. Name several, as in --gpu-memory 8x80GB.")
    if settings.device not in (None, "cuda"):
        raise InputError('--gpu-memory plans for a GPU. Leave it out, or remove the setting "device".')
    size = int(float(found[2]) * unit)
    return _Cards(torch.device("cuda"), settings.precision or "bf16", settings.fsdp, number=number, size=size)
