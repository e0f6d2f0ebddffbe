"""Measuring the stored stages. Each figure is stored too, by its probe's content, so a probe can be added."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder
from keeptune.jobs.inspect.layers import inspect_pair
from keeptune.jobs.study.grid import Arm
from keeptune.jobs.study.material import Material
from keeptune.jobs.study.mixture import Mixture
from keeptune.jobs.study.records import (
    ArmRun,
    Measured,
    StageFolder,
    StageRecord,
    StageResult,
    Standing,
    Work,
)
from keeptune.jobs.study.training import free_earlier_models, model_after, model_before
from keeptune.jobs.study.tree import Node
from keeptune.measure.probes import Probe, probe_key
from keeptune.measure.scoring import pair, score
from keeptune.models.objectives import TokenObjective
from keeptune.models.placement import Placement
from keeptune.models.sharding import original
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import read_record
from keeptune.setup.curve import mean_loss

_INSPECTED_SHARE = 8  # inspecting reads a probe once for every layer, so it takes this much less of it


class Examiner:
    def __init__(self, material: Material, stages: Path) -> None:
        self._material, self._stages = material, stages
        self._keys = {
            name: "-".join(probe_key(probe) for probe in (one.test, one.validation) if probe)
            for name, one in material.sets.items()
            if one.test
        }
        self._samples = {sample.name: probe_key(sample) for sample in material.samples}

    def run(self, arm: Arm, nodes: Sequence[Node]) -> ArmRun:
        return ArmRun(
            values=arm.values,
            seed=nodes[0].seed,
            method=arm.method,
            retained=arm.retained,
            later=arm.later,
            stages=[self._stage(node, arm.retained) for node in nodes],
        )

    def _stage(self, node: Node, retained: str) -> StageResult:
        material, trained = self._material, node if node.draws else node.parent
        assert trained
        free_earlier_models(material)
        folder = StageFolder(self._stages, trained.key)
        stored = read_record(folder.measured, Measured) if folder.measured.exists() else Measured()
        standings, inspections = dict(stored.standings), dict(stored.inspections)
        model: Callable[[], Any] = cache(lambda: model_after(trained, material, self._stages))
        for name, key in self._keys.items():
            if key not in standings:
                one = material.sets[name]
                assert one.test
                objective = material.objective(model())
                standings[key] = _standing(model(), objective, one.test, one.validation, material.encoder)
        # Against random weights, every figure would only say that training happened.
        inspected = material.plan.inspect and node.draws and (node.parent or material.origin.pretrained)
        probe = material.sets[retained].test
        assert probe
        sample = probe.head(max(1, material.plan.probe_tokens // _INSPECTED_SHARE))
        if inspected and probe_key(sample) not in inspections:
            # It compares and swaps whole matrices, so a sharded study does it in host memory.
            before, after = original(model_before(node, material, self._stages)), original(model())
            objective = material.objective(model())
            if material.placement.fsdp:
                objective = replace(objective, placement=Placement(after.device, "fp32"))
            try:
                inspections[probe_key(sample)] = inspect_pair(before, after, objective, sample)
            except InputError as error:  # as where a method adds layers; the scores stand without it
                material.warnings.add(f"The stage {node.stage.name} is not inspected. {error}")
        if (measured := Measured(standings=standings, inspections=inspections)) != stored:
            write_text(folder.measured, measured.model_dump_json())
        work = self._work(node, read_record(folder.record, StageRecord)) if node.draws else Work()
        return StageResult(
            **work.model_dump(include=set(Work.model_fields)),
            number=node.number,
            name=node.stage.name,
            key=trained.key,
            methods=node.stage.method,
            lora=node.stage.lora,
            lr=node.stage.lr,
            probes={name: standings[key] for name, key in self._keys.items()},
            inspection=inspections.get(probe_key(sample)) if inspected else None,
        )

    def _work(self, node: Node, record: StageRecord) -> Work:
        """In this plan's names. The plan that trained the stage may have meant other data by them."""
        stored = {key: name for name, key in record.traced.items()}
        trace = [
            point.model_copy(update={"probe": name})
            for point in record.trace
            for name, key in self._samples.items()
            if stored.get(key) == point.probe
        ]
        blocks = Mixture(node.draws, {}, node.batch_size, node.stage_seed).blocks_within(record.steps)
        tokens = {name: count * (self._material.plan.max_length - 1) for name, count in blocks.items()}
        return record.model_copy(update={"trace": trace, "tokens": tokens})


def _standing(
    model: Any, objective: TokenObjective, test: Probe, validation: Probe | None, encoder: Encoder
) -> Standing:
    scores = score(model, objective, [test])
    items = pair([test], scores, scores, encoder, text=False)
    right = [item.right_after for item in items if item.right_after is not None]
    return Standing(
        loss=mean_loss(scores[test.name]),
        validation_loss=mean_loss(score(model, objective, [validation])[validation.name])
        if validation
        else None,
        accuracy=sum(right) / len(right) if right else None,
        tokens=sum(len(item.loss_after) for item in items),
    )
