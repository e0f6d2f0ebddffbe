"""Training one stage of a study, and keeping its model."""

import gc
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from keeptune.inputs.batch import Batch
from keeptune.jobs.study.grid import stage_methods
from keeptune.jobs.study.material import Material
from keeptune.jobs.study.mixture import Mixture
from keeptune.jobs.study.records import StageFolder, StageRecord, TracePoint
from keeptune.jobs.study.tree import Node
from keeptune.measure.probes import probe_key
from keeptune.measure.scoring import score
from keeptune.methods.early_stop import EarlyStop
from keeptune.methods.logbook import Logbook
from keeptune.models import adapters
from keeptune.models.export import save_model
from keeptune.models.sharding import collected
from keeptune.models.source import ModelSource
from keeptune.runs.atomic import remove, write_text
from keeptune.runs.checksums import require_intact
from keeptune.seeds import short_hash
from keeptune.setup.curve import Watch, mean_loss
from keeptune.train.loop import Diverged, Optimisation, train
from keeptune.train.method import Method, Stage, TextContext
from keeptune.train.stack import prepare_stage

_TRACE_POINTS = 8


class _Trace(Watch):
    """A stage may be resumed by a plan with other probes, which must not inherit these readings."""

    def _prefix(self) -> str:
        return short_hash([probe_key(probe) for probe in self._probes])

    def state(self) -> dict[str, torch.Tensor]:
        prefix = self._prefix()
        return {prefix + step: losses for step, losses in super().state().items()}

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        prefix = self._prefix()
        super().load_state({key[len(prefix) :]: one for key, one in state.items() if key.startswith(prefix)})


def free_earlier_models(material: Material) -> None:
    """A sharded model is in a reference cycle, and stays on the device until that is collected."""
    if material.placement.fsdp:
        gc.collect()


def model_before(node: Node, material: Material, stages: Path) -> Any:
    if node.parent is None:
        return material.origin.load(material.placement, node.seed)
    return model_after(node.parent, material, stages)


def model_after(node: Node, material: Material, stages: Path) -> Any:
    require_intact(folder := StageFolder(stages, node.key).model)
    return ModelSource(folder).load(material.placement, torch.float32)


def prepared(
    node: Node, base: Any, material: Material, batches: Callable[[int], Batch]
) -> tuple[Any, Stage, list[Method]]:
    """The model to train, with its stage and its methods."""
    methods, length = stage_methods(node.stage), material.plan.max_length
    language = TextContext(
        material.encoder,
        length,
        material.origin.context_length,
        min(node.batch_size, node.blocks) * length,
        {role: material.method_file(path)[1] for one in methods for role, path in one.files().items()},
        material.measured,
    )
    stage = Stage(node.steps, node.stage_seed, material.objective(base), batches, language=language)
    model = adapters.trainable(base, node.stage.lora, stage.seed, unadapted=node.stage.embeddings)
    return *prepare_stage(model, stage, methods, base, material.placement), methods


def train_stage(node: Node, material: Material, stages: Path) -> None:
    plan, settings, folder = material.plan, node.stage, StageFolder(stages, node.key)
    blocks = {name: one.blocks for name, one in material.sets.items() if one.blocks}
    mixture = Mixture(node.draws, blocks, node.batch_size, node.stage_seed)
    free_earlier_models(material)
    base = model_before(node, material, stages)
    objective = material.objective(base)
    samples = material.samples
    # Denser early on, where most happens.
    due = {math.ceil(node.steps * (point / _TRACE_POINTS) ** 2) for point in range(1, _TRACE_POINTS)}
    watch = _Trace(samples, objective, due)
    first = watch.read(base)
    model, stage, methods = prepared(node, base, material, mixture)
    del base
    stop = None
    if rule := settings.stop:
        probe = material.sets[rule.probe].validation
        assert probe
        stop = EarlyStop(
            lambda model: mean_loss(score(model, objective, [probe])[probe.name]),
            rule.every or mixture.steps_per_epoch,
            rule.patience,
            rule.below,
        )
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
    about = settings.model_dump() | {"seed": node.seed, "method": "+".join(settings.method)}
    with Logbook().opened(plan.log, folder.path, about) as logbook:
        log = train(
            model, stage, [*methods, watch, logbook], optimisation, folder.checkpoint, plan.checkpoint_every
        )

    kept, stride = stop.best_step if stop else len(log), plan.max_length - 1
    last = watch.read(model)
    if not math.isfinite(sum(last)):
        raise Diverged
    during = {step: losses for step, losses in watch.losses.items() if step < kept}
    trace = [
        TracePoint(tokens=mixture.blocks_within(step).total() * stride, probe=sample.name, loss=loss)
        for step, losses in sorted(({0: first, kept: last} | during).items())
        for sample, loss in zip(samples, losses, strict=True)
    ]
    record = StageRecord(
        settings=node.settings,
        traced={sample.name: probe_key(sample) for sample in samples},
        steps=kept,
        tokens={name: count * stride for name, count in mixture.blocks_within(kept).items()},
        epochs=kept / mixture.steps_per_epoch,
        stopped_early=kept < node.steps,
        seconds=sum(step.seconds for step in log),
        trace=trace,
    )
    save_model(
        collected(model, adapters.changing_weights(model)),
        material.encoder.tokenizer,
        folder.model,
        None,
        None,
    )
    write_text(folder.record, record.model_dump_json())
    remove(folder.checkpoint)
