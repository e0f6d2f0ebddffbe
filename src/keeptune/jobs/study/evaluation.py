"""Measuring the stored stages. Each figure is stored too, by its probe's content, so a probe can be added."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.jobs.inspect.layers import inspect_pair
from keeptune.jobs.inspect.records import Inspection
from keeptune.jobs.study.inputs import StudyInputs
from keeptune.jobs.study.plan import ArmPlan
from keeptune.jobs.study.records import (
    ArmRun,
    Measured,
    StageFolder,
    StageRecord,
    StageResult,
    Standing,
    Work,
)
from keeptune.jobs.study.stages import StudyStage, free_earlier_models, model_after, model_before
from keeptune.measure.probes import Probe, probe_key
from keeptune.measure.scoring import pair, score
from keeptune.models.placement import Placement
from keeptune.models.sharding import original
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import read_record
from keeptune.setup.measurement import mean_loss, probe_loss

_INSPECTED_SHARE = 8  # inspecting reads a probe once for every layer, so it takes this much less of it


class StudyEval:
    def __init__(self, inputs: StudyInputs, stages: Path) -> None:
        self._inputs, self._stages = inputs, stages
        self._tests = {name: one.test for name, one in inputs.sets.items() if one.test}
        self._keys = {
            name: "-".join(filter(None, [probe_key(test), inputs.sets[name].validation_key]))
            for name, test in self._tests.items()
        }
        self._samples = {sample.name: probe_key(sample) for sample in inputs.samples}

    def measure(self, arm: ArmPlan, stages: Sequence[StudyStage]) -> ArmRun:
        return ArmRun(
            values=arm.values,
            seed=stages[0].seed,
            method=arm.method,
            retained=arm.retained,
            later=arm.later,
            stages=[self._stage(stage, arm.retained) for stage in stages],
        )

    def _stage(self, stage: StudyStage, retained: str) -> StageResult:
        inputs, trained = self._inputs, stage if stage.draws else stage.parent
        assert trained
        free_earlier_models(inputs)
        folder = StageFolder(self._stages, trained.key)
        stored = read_record(folder.measured, Measured) if folder.measured.exists() else Measured()
        standings, inspections = dict(stored.standings), dict(stored.inspections)
        model = cache(lambda: model_after(trained, inputs, self._stages))  # loaded only for what is missing
        for name, key in self._keys.items():
            if key not in standings:
                standings[key] = self._standing(model(), self._tests[name], inputs.sets[name].validation)

        # Against random weights, every figure would only say that training happened.
        inspected = inputs.plan.inspect and stage.draws and (stage.parent or inputs.model.pretrained)
        sample = self._tests[retained].head(max(1, inputs.plan.probe_tokens // _INSPECTED_SHARE))
        key = probe_key(sample)
        if inspected and key not in inspections and (found := self._inspect(stage, model(), sample)):
            inspections[key] = found
        if (measured := Measured(standings=standings, inspections=inspections)) != stored:
            write_text(folder.measured, measured.model_dump_json())
        work = self._work(stage, read_record(folder.record, StageRecord)) if stage.draws else Work()
        return StageResult(
            **work.model_dump(include=set(Work.model_fields)),
            number=stage.number,
            name=stage.settings.name,
            key=trained.key,
            methods=stage.settings.method,
            lora=stage.settings.lora,
            lr=stage.settings.lr,
            probes={name: standings[probe] for name, probe in self._keys.items()},
            inspection=inspections.get(key) if inspected else None,
        )

    def _standing(self, model: Any, test: Probe, validation: Probe | None) -> Standing:
        objective = self._inputs.objective(model)
        scores = score(model, objective, [test])
        items = pair([test], scores, scores, self._inputs.encoder, text=False)
        right = [item.right_after for item in items if item.right_after is not None]
        return Standing(
            loss=mean_loss(scores[test.name]),
            validation_loss=probe_loss(model, objective, validation) if validation else None,
            accuracy=sum(right) / len(right) if right else None,
            tokens=sum(len(item.loss_after) for item in items),
        )

    def _inspect(self, stage: StudyStage, model: Any, sample: Probe) -> Inspection | None:
        # It compares and swaps whole matrices, so a sharded study does it in host memory.
        before, after = original(model_before(stage, self._inputs, self._stages)), original(model)
        objective = self._inputs.objective(model)
        if self._inputs.placement.fsdp:
            objective = replace(objective, placement=Placement(after.device, "fp32"))
        try:
            return inspect_pair(before, after, objective, sample)
        except InputError as error:  # as where a method adds layers; the scores stand without it
            self._inputs.warnings.add(f"The stage {stage.settings.name} is not inspected. {error}")
            return None

    def _work(self, stage: StudyStage, record: StageRecord) -> Work:
        """With this plan's names for the data. The plan that trained the stage may have had others."""
        stored = {key: name for name, key in record.traced.items()}
        trace = [
            point.model_copy(update={"probe": name})
            for point in record.trace
            for name, key in self._samples.items()
            if stored.get(key) == point.probe
        ]
        tokens = stage.mixture(self._inputs).tokens_within(record.steps, self._inputs.plan.stride)
        return record.model_copy(update={"trace": trace, "tokens": dict(tokens)})
