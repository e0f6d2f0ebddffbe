"""A study's stages: planning them, estimating their time, and training one.

A stage's key is a hash of all that decides its weights. So arms share their stages for as long as they
agree, and a stored stage is never trained again.
"""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from keeptune import processes
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import document
from keeptune.jobs.study.data import Draw, Mixture
from keeptune.jobs.study.inputs import StudyInputs
from keeptune.jobs.study.plan import ArmPlan, Portion, StageSettings, stage_methods
from keeptune.jobs.study.records import StageFolder, StageRecord, TracePoint
from keeptune.measure.probes import probe_key
from keeptune.methods.observers import EarlyStop, Logbook
from keeptune.models import adapters
from keeptune.models.export import save_model
from keeptune.models.sharding import collected
from keeptune.models.source import ModelSource
from keeptune.runs.atomic import remove, write_text
from keeptune.runs.checksums import require_intact
from keeptune.seeds import keyed_seed, short_hash
from keeptune.setup.measurement import LossTrace, probe_loss
from keeptune.train.loop import Diverged, Optimisation, train
from keeptune.train.method import Method, Stage, TextContext, prepare_stage

_UNFETCHED_BLOCKS = 1 << 50  # a dry run assumes that a stream is long enough
_TRACE_POINTS = 8
_SCORING_COST = 0.3  # of a scored token, in trained tokens
_SCORINGS_OF_A_PROBE = 3  # in a stage: its test rows, its validation rows, and the trace


@dataclass(frozen=True, eq=False)
class StudyStage:
    """One stage of one arm under one seed. One that comes to no tokens has no draws, and is not trained."""

    parent: "StudyStage | None"  # the last stage before it that trains
    number: int
    seed: int
    settings: StageSettings
    draws: list[Draw]
    batch_size: int
    identity: dict[str, Any]  # all that decides its weights

    @cached_property
    def key(self) -> str:
        return short_hash(self.identity)

    @property
    def blocks_per_epoch(self) -> int:
        return sum(draw.count for draw in self.draws)

    @property
    def steps(self) -> int:
        return self.settings.epochs * math.ceil(self.blocks_per_epoch / self.batch_size)

    @property
    def stage_seed(self) -> int:
        """It is the same in every arm, so that a later stage reads the same batches in each."""
        return keyed_seed(self.seed, "stage", self.number)

    def mixture(self, inputs: StudyInputs) -> Mixture:
        blocks = {name: one.blocks for name, one in inputs.sets.items() if one.blocks}
        return Mixture(self.draws, blocks, self.batch_size, self.stage_seed)


def plan_stages(arm: ArmPlan, seed: int, inputs: StudyInputs) -> list[StudyStage]:
    stages: list[StudyStage] = []
    parent, sets = None, inputs.sets
    for number, settings in enumerate(arm.stages, 1):
        draws = _draws(settings, inputs, f"stages[{number}]")
        if not (draws or parent):
            raise InputError(f"stages[{number}].data in {inputs.name} comes to no tokens. Give it some.")
        batch_size, methods = settings.batch_size or inputs.plan.batch_size, stage_methods(settings)
        identity = settings.model_dump(mode="json", exclude={"name", "data"}, exclude_defaults=True)
        identity |= {
            "after": parent.key if parent else inputs.identity,
            "number": number,
            "seed": seed,
            "batch_size": batch_size,
            "data": [[sets[draw.name].identity, draw.first, draw.last, draw.count] for draw in draws],
            "methods": {method.name: _without_paths(method) for method in methods},
            "files": [inputs.method_file(path)[0] for one in methods for path in one.files().values()],
        }
        identity |= {role: digest for one in methods for role, digest in one.fingerprints().items()}
        if settings.stop:
            identity["stop"]["probe"] = sets[settings.stop.probe].validation_key or settings.stop.probe
        stages.append(StudyStage(parent, number, seed, settings, draws, batch_size, identity))
        parent = stages[-1] if draws else parent
    return stages


def _without_paths(method: Method) -> dict[str, Any]:
    """A file counts by its content, wherever it lies."""
    paths = list(method.files().values())
    return {name: one for name, one in method.settings.model_dump(mode="json").items() if one not in paths}


def _draws(stage: StageSettings, inputs: StudyInputs, table: str) -> list[Draw]:
    stride = inputs.plan.stride
    ranges = [_block_range(portion, inputs) for portion in stage.data]
    counts = [
        len(blocks) if portion.tokens is None else math.ceil(portion.tokens / stride)
        for portion, blocks in zip(stage.data, ranges, strict=True)
    ]
    # The portions without a share decide the stage's size, and the others are fitted to it.
    fixed = sum(count for portion, count in zip(stage.data, counts, strict=True) if portion.share is None)
    total = fixed / (1 - sum(portion.share or 0 for portion in stage.data))
    draws = []
    for place, (portion, blocks, count) in enumerate(zip(stage.data, ranges, counts, strict=True), 1):
        count = count if portion.share is None else round(portion.share * total)
        if count and not blocks:
            raise InputError(
                f"{table}.data[{place}] in {inputs.name} asks for tokens of an empty part of "
                f"{portion.name}. Move from and to apart, or give more data."
            )
        if count > len(blocks):
            inputs.warnings.add(
                f"The stage {stage.name} asks for {count * stride:,} tokens of a part of {portion.name} "
                f"that has {len(blocks) * stride:,}, so it repeats them."
            )
        if not blocks and portion.start < portion.end:
            inputs.warnings.add(
                f"The stage {stage.name} takes less than a block of {portion.name}, and so none."
            )
        if count:
            draws.append(Draw(portion.name, blocks.start, blocks.stop, count))
    return draws


def _block_range(portion: Portion, inputs: StudyInputs) -> range:
    """Both ends round alike, so `to = x` and `from = x` divide a set with no gap and no overlap."""
    stride, blocks = inputs.plan.stride, len(inputs.sets[portion.name].blocks or ()) or _UNFETCHED_BLOCKS
    if portion.size:
        if portion.size // stride > blocks:
            inputs.warnings.add(
                f"{portion.name} has {blocks * stride:,} tokens to train on, fewer than the size of "
                f"{portion.size:,}, so all of them are used."
            )
        blocks = min(blocks, portion.size // stride)
    return range(round(portion.start * blocks), round(portion.end * blocks))


def estimate_seconds(stages: Sequence[StudyStage], inputs: StudyInputs) -> float:
    """An upper bound, if a stage may stop early. Preparing each kind of stage also shows what it refuses."""
    if not stages:
        return 0.0
    plan, base = inputs.plan, inputs.model.load(inputs.placement, 0)
    block = document([index % inputs.model.vocabulary for index in range(plan.max_length)])
    paces: dict[bool, float] = {}  # seconds a token, with LoRA and without
    overheads: dict[str, float] = {}
    seconds = 0.0
    for planned in stages:
        settings, identity, lora = planned.settings, planned.identity, planned.settings.lora
        kind = short_hash([identity["methods"], identity["files"], lora, planned.steps, planned.batch_size])
        if kind not in overheads:
            batch = collate([block] * planned.batch_size)
            try:
                model, stage = _prepare(planned, base, inputs, partial(lambda same, _step: same, batch))
            except InputError as error:
                raise InputError(f"stages[{planned.number}] in {inputs.name}: {error}") from None
            overheads[kind] = sum(method.overhead() for method in stage.methods)
            if bool(lora) not in paces:
                paces[bool(lora)] = _seconds_per_token(model, stage, batch)
        scorings = _SCORINGS_OF_A_PROBE * len(plan.data) + (settings.epochs if settings.stop else 0)
        tokens = (
            settings.epochs * planned.blocks_per_epoch * plan.max_length + planned.steps * overheads[kind]
        )
        seconds += paces[bool(lora)] * (tokens + _SCORING_COST * scorings * plan.probe_tokens)
    return seconds


def _seconds_per_token(model: Any, stage: Stage, batch: Batch) -> float:
    part, times = stage.objective.split(batch)[0], list[float]()
    while len(times) < 2 or (sum(times) < 1 and len(times) < 5):  # the first pass is slow
        started = time.monotonic()
        loss = stage.objective.predict(model, part).losses.mean()
        loss.backward()
        loss.item()  # waits for a GPU
        times.append(processes.gathered(time.monotonic() - started)[0])  # all must make as many passes
    return min(times) / part.targets.numel() / processes.count()


def free_earlier_models(inputs: StudyInputs) -> None:
    """A sharded model is in a reference cycle, and stays on the device until that is collected."""
    if inputs.placement.fsdp:
        gc.collect()


def model_before(planned: StudyStage, inputs: StudyInputs, stages: Path) -> Any:
    if planned.parent is None:
        return inputs.model.load(inputs.placement, planned.seed)
    return model_after(planned.parent, inputs, stages)


def model_after(planned: StudyStage, inputs: StudyInputs, stages: Path) -> Any:
    require_intact(folder := StageFolder(stages, planned.key).model)
    return ModelSource(folder).load(inputs.placement, torch.float32)


class _Trace(LossTrace):
    """A stage may be resumed by a plan with other probes, so the saved losses are named by their probes."""

    def _prefix(self) -> str:
        return short_hash([probe_key(probe) for probe in self._probes])

    def state(self) -> dict[str, torch.Tensor]:
        prefix = self._prefix()
        return {prefix + step: losses for step, losses in super().state().items()}

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        prefix = self._prefix()
        super().load_state({key[len(prefix) :]: one for key, one in state.items() if key.startswith(prefix)})


def _prepare(
    planned: StudyStage,
    base: Any,
    inputs: StudyInputs,
    batches: Callable[[int], Batch],
    checkpoint: Path | None = None,
) -> tuple[Any, Stage]:
    methods, length = stage_methods(planned.settings), inputs.plan.max_length
    language = TextContext(
        inputs.encoder,
        length,
        inputs.model.context_length,
        min(planned.batch_size, planned.blocks_per_epoch) * length,
        {role: inputs.method_file(path)[1] for one in methods for role, path in one.files().items()},
        inputs.measured,
    )
    stage = Stage(planned.steps, planned.stage_seed, inputs.objective(base), batches, language=language)
    model = adapters.trainable(
        base, planned.settings.lora, stage.seed, unadapted=planned.settings.embeddings, checkpoint=checkpoint
    )
    return prepare_stage(model, stage, methods, base, inputs.placement)


def train_stage(planned: StudyStage, inputs: StudyInputs, stages: Path) -> None:
    """Train it, or resume it from its checkpoint, and store its model and its record."""
    plan, settings, folder = inputs.plan, planned.settings, StageFolder(stages, planned.key)
    free_earlier_models(inputs)
    base, mixture = model_before(planned, inputs, stages), planned.mixture(inputs)
    objective = inputs.objective(base)
    # Denser early on, where the loss changes most.
    due = {math.ceil(planned.steps * (point / _TRACE_POINTS) ** 2) for point in range(1, _TRACE_POINTS)}
    trace = _Trace(inputs.samples, objective, due)
    first = trace.read(base)
    model, stage = _prepare(planned, base, inputs, mixture, folder.checkpoint)
    del base
    methods, stop = [*stage.methods, trace], None
    if rule := settings.stop:
        probe = inputs.sets[rule.probe].validation
        assert probe
        every = rule.every or mixture.steps_per_epoch
        stop = EarlyStop(lambda model: probe_loss(model, objective, probe), every, rule.patience, rule.below)
        stop.prepare(model, stage)
        methods.insert(0, stop)  # the best weights come back before another method edits them

    optimisation = Optimisation(
        settings.lr,
        settings.warmup,
        settings.weight_decay,
        settings.max_grad_norm,
        settings.decay,
        settings.beta2,
    )
    folder.path.mkdir(parents=True, exist_ok=True)
    about = settings.model_dump() | {"seed": planned.seed, "method": "+".join(settings.method)}
    with Logbook().opened(plan.log, folder.path, about) as logbook:
        log = train(model, stage, [*methods, logbook], optimisation, folder.checkpoint, plan.checkpoint_every)
    steps, last = stop.best_step if stop else len(log), trace.read(model)
    if not math.isfinite(sum(last)):
        raise Diverged

    during = {step: losses for step, losses in trace.losses.items() if step < steps}
    record = StageRecord(
        settings=planned.identity,
        traced={sample.name: probe_key(sample) for sample in inputs.samples},
        steps=steps,
        tokens=mixture.tokens_within(steps, plan.stride),
        epochs=steps / mixture.steps_per_epoch,
        stopped_early=steps < planned.steps,
        seconds=sum(step.seconds for step in log),
        trace=[
            TracePoint(tokens=mixture.tokens_within(step, plan.stride).total(), probe=sample.name, loss=loss)
            for step, losses in sorted(({0: first, steps: last} | during).items())
            for sample, loss in zip(inputs.samples, losses, strict=True)
        ],
    )
    whole = collected(model, adapters.changing_weights(model))
    save_model(whole, inputs.encoder.tokenizer, folder.model, None, None)
    write_text(folder.record, record.model_dump_json())
    remove(folder.checkpoint)
