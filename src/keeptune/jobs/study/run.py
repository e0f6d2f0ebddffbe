"""`keeptune study`: a plan of several stages, over a grid of settings and seeds."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.reader import Source
from keeptune.jobs.study.evaluation import StudyEval
from keeptune.jobs.study.inputs import StudyInputs, naming_plan_keys
from keeptune.jobs.study.plan import ArmPlan, PlanSource, plan_arms, plan_name, read_plan
from keeptune.jobs.study.records import (
    COMMAND,
    ArmOutline,
    ArmRun,
    StageFolder,
    StudyFolder,
    StudyOutline,
    StudyResult,
)
from keeptune.jobs.study.report import render_study, results_csv
from keeptune.jobs.study.stages import (
    StudyStage,
    estimate_seconds,
    plan_stages,
    train_stage,
)
from keeptune.reporting.formats import count
from keeptune.runs.atomic import write_text
from keeptune.runs.paths import Paths, texts_in
from keeptune.setup.run import guarded, open_run
from keeptune.train.loop import Diverged

Runs = Sequence[tuple[ArmPlan, list[StudyStage]]]


def study(
    plan: PlanSource,
    out: str | os.PathLike[str] | None = None,
    *,
    data: Mapping[str, Source] | None = None,
    values: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    preset: str | None = None,
    dry_run: bool = False,
    fsdp: bool = False,
    log: str | Sequence[str] | None = None,
) -> StudyResult | StudyOutline:
    """Run every arm of `plan`: a TOML file, a built-in plan's name, or a mapping of the same content.

    `values` replaces the choices of the plan's variables, as in {"mix": [0, 0.5]}. Stages that `out`
    already holds are not trained again. With `dry_run` nothing is trained or written, and the outline is
    returned. Raises InputError or RunError.
    """
    with naming_plan_keys(), guarded(), processes.together():
        settings = read_plan(plan, preset, seeds=seeds, fsdp=fsdp or None, log=log or None)
        name, data, values = plan_name(plan), dict(data or {}), dict(values or {})
        arms = plan_arms(settings, values, name)
        if out is None and not dry_run:
            raise InputError("A study needs a folder. Add --out DIR, or --dry-run to see what it would do.")
        folder = None if out is None else StudyFolder(out)
        if folder:
            folder.require_ours_or_empty()
        if folder and folder.used:
            folder.require_same_run(COMMAND, {}, {})
        inputs = StudyInputs(settings, name, arms, data, folder.tokenizers if folder else None, dry_run)
        # Every arm has one seed before any has two.
        runs = [(arm, plan_stages(arm, seed, inputs)) for seed in range(settings.seeds) for arm in arms]
        outline = _outline(runs, inputs, folder.stored_keys() if folder else set())
        if dry_run or folder is None:
            return outline

        chosen = {"plan": settings.model_dump(mode="json"), "values": values, "seeds": outline.seeds}
        paths = Paths([name, *texts_in(chosen), *data.values(), *inputs.sources.values()])
        # Any plan may extend the folder, so nothing tells one study from another.
        with open_run(folder, COMMAND, {}, chosen, {}, paths) as manifest:
            folder.describe(manifest)
            inputs.model.save_tokenizer(folder.tokenizers)
            result = _train_and_measure(runs, inputs, folder, outline, paths)
            write_text(folder.report, render_study(result))
            return result


def _outline(runs: Runs, inputs: StudyInputs, stored: set[str]) -> StudyOutline:
    def tokens(stage: StudyStage) -> int:
        return stage.settings.epochs * stage.blocks_per_epoch * inputs.plan.stride

    distinct = {stage.key: stage for _, stages in runs for stage in stages if stage.draws}
    left = [stage for key, stage in distinct.items() if key not in stored]
    return StudyOutline(
        title=inputs.plan.title,
        parameters=inputs.model.parameters,
        seeds=list(range(inputs.plan.seeds)),
        arms=[
            ArmOutline(values=arm.values, tokens=list(map(tokens, stages)))
            for arm, stages in runs
            if stages[0].seed == 0
        ],
        stages=len(distinct),
        stages_left=len(left),
        tokens_left=sum(map(tokens, left)),
        seconds_left=estimate_seconds(left, inputs),
        warnings=inputs.warnings,
    )


def _untrained(stages: list[StudyStage], folder: StudyFolder) -> list[StudyStage]:
    return [one for one in stages if one.draws and not StageFolder(folder.stages, one.key).record.exists()]


def _train_and_measure(
    runs: Runs, inputs: StudyInputs, folder: StudyFolder, outline: StudyOutline, paths: Paths
) -> StudyResult:
    evaluation, numbers = StudyEval(inputs, folder.stages), itertools.count(1)
    finished: dict[int, ArmRun] = {}
    dropped: set[int] = set()  # all runs of an arm that diverged: its other seeds alone would flatter it

    def store() -> StudyResult:
        result = StudyResult(
            title=outline.title,
            model=inputs.model.name,
            parameters=outline.parameters,
            data=inputs.sources,
            runs=[finished[index] for index in sorted(finished.keys() - dropped)],
            unfinished=len(runs) - len(finished.keys() | dropped),
            warnings=inputs.warnings,
        )
        result = paths.out_of(result)
        folder.store(result, results_csv(result))
        return result

    progress.note(
        f"{count(len(outline.arms), 'arm')} under {count(len(outline.seeds), 'seed')}: "
        f"{count(outline.stages, 'distinct stage')}, with {outline.stages_left} left to train"
        + (f", in about {progress.duration(outline.seconds_left)}." if outline.stages_left else ".")
    )
    # The stored runs come first, so that a study that is extended and then stopped still shows them.
    waiting = [bool(_untrained(stages, folder)) for _, stages in runs]
    for index in sorted(range(len(runs)), key=waiting.__getitem__):
        if index in dropped:
            continue
        arm, stages = runs[index]
        for stage in _untrained(stages, folder):
            about = f"{stage.settings.name}, seed {stage.seed}{_varied(arm, runs)}"
            progress.note(f"Stage {next(numbers)} of {outline.stages_left}: {about}")
            try:
                train_stage(stage, inputs, folder.stages)
            except Diverged:
                failed = [other for other, its in runs if stage.key in {one.key for one in its}]
                dropped.update(place for place, (other, _) in enumerate(runs) if other in failed)
                inputs.warnings.add(
                    f"The loss is not finite in {about}, so its arm is left out. Lower its lr."
                )
                break
        else:
            finished[index] = evaluation.measure(arm, stages)
            if waiting[index]:
                store()
    if not finished.keys() - dropped:
        raise RunError("The loss is not finite in every arm. Lower the stages' lr.")
    if others := folder.stored_keys() - {stage.key for _, stages in runs for stage in stages}:
        progress.note(f"Not in this plan, so kept and not reported: {count(len(others), 'stored stage')}.")
    return store()


def _varied(arm: ArmPlan, runs: Runs) -> str:
    return "".join(
        f", {name} {value}"
        for name, value in arm.values.items()
        if any(other.values.get(name) != value for other, _ in runs)
    )
