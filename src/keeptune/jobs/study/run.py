"""`keeptune study`: a plan of several stages, over a grid of settings and seeds."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.reader import Source
from keeptune.jobs.study.grid import Arm, plan_arms
from keeptune.jobs.study.material import Material
from keeptune.jobs.study.outline import seconds_for
from keeptune.jobs.study.reading import PlanSource, plan_name, read_plan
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
from keeptune.jobs.study.results import Examiner
from keeptune.jobs.study.schema import StudyPlan
from keeptune.jobs.study.training import train_stage
from keeptune.jobs.study.tree import Node, grow
from keeptune.jobs.study.wording import in_plan_terms
from keeptune.reporting import formats
from keeptune.runs.atomic import write_text
from keeptune.runs.paths import Paths, texts_in
from keeptune.runs.records import Manifest
from keeptune.setup.run import guarded, versions
from keeptune.setup.settings import validate
from keeptune.train.loop import Diverged

Runs = Sequence[tuple[Arm, list[Node]]]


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
    with in_plan_terms(), guarded(), processes.together():
        name, read = plan_name(plan), read_plan(plan, preset)
        flags = {"fsdp": fsdp, "log": [log] if isinstance(log, str) else log}
        if flags := {key: value for key, value in flags.items() if value}:
            read = validate(
                StudyPlan, read.model_dump(exclude_unset=True) | flags, name, flags=frozenset(flags)
            )
        arms = plan_arms(read, values or {}, name)
        if seeds is not None and seeds < 1:
            raise InputError(f"--seeds cannot be {seeds}: it is how many seeds to run. Give 1 or more.")
        if out is None and not dry_run:
            raise InputError("A study needs a folder. Add --out DIR, or --dry-run to see what it would do.")
        folder = None if out is None else StudyFolder(out)
        if folder:
            folder.require_ours_or_empty()
        if folder and folder.used:
            folder.require_same_run(COMMAND, {}, {})
        material = Material(read, name, arms, data or {}, folder.tokenizers if folder else None, dry_run)
        # Every arm has one seed before any has two.
        runs = [(arm, grow(arm, seed, material)) for seed in range(seeds or read.seeds) for arm in arms]
        outline = _outline(runs, material, folder)
        if dry_run or folder is None:
            return outline
        settings = {
            "plan": read.model_dump(mode="json"),
            "values": dict(values or {}),
            "seeds": outline.seeds,
        }
        manifest = Manifest(command=COMMAND, requested={}, settings=settings, inputs={}, versions=versions())
        paths = Paths([name, *texts_in(settings), *(data or {}).values(), *material.sources.values()])
        manifest = paths.manifest_for(folder, manifest)
        with folder.claimed(manifest):
            folder.describe(manifest)
            material.origin.keep_tokenizer(folder.tokenizers)
            return _conduct(runs, material, folder, outline, paths)


def _outline(runs: Runs, material: Material, folder: StudyFolder | None) -> StudyOutline:
    def tokens(node: Node) -> int:
        return node.stage.epochs * node.blocks * (material.plan.max_length - 1)

    distinct = {node.key: node for _, nodes in runs for node in nodes if node.draws}
    left = [node for node in distinct.values() if not (folder and _stored(node, folder))]
    return StudyOutline(
        title=material.plan.title,
        parameters=material.origin.parameters,
        seeds=sorted({nodes[0].seed for _, nodes in runs}),
        arms=[
            ArmOutline(values=arm.values, tokens=[tokens(node) for node in nodes])
            for arm, nodes in runs
            if nodes[0].seed == 0
        ],
        stages=len(distinct),
        stages_left=len(left),
        tokens_left=sum(map(tokens, left)),
        seconds_left=seconds_for(left, material),
        warnings=material.warnings,
    )


def _stored(node: Node, folder: StudyFolder) -> bool:
    return not node.draws or StageFolder(folder.stages, node.key).record.exists()


def _conduct(
    runs: Runs, material: Material, folder: StudyFolder, outline: StudyOutline, paths: Paths
) -> StudyResult:
    examiner = Examiner(material, folder.stages)
    finished: dict[int, ArmRun] = {}
    lost: set[int] = set()  # the runs of any arm that diverged: its other seeds alone would flatter it
    trained = 0

    def store() -> StudyResult:
        result = StudyResult(
            title=outline.title,
            model=material.origin.name,
            parameters=outline.parameters,
            data=material.sources,
            runs=[finished[index] for index in sorted(finished.keys() - lost)],
            unfinished=len(runs) - len(finished.keys() | lost),
            warnings=material.warnings,
        )
        result = paths.out_of(result)
        folder.store(result, results_csv(result))
        return result

    progress.note(
        f"{formats.count(len(outline.arms), 'arm')} under {formats.count(len(outline.seeds), 'seed')}: "
        f"{formats.count(outline.stages, 'distinct stage')}, with {outline.stages_left} left to train"
        + (f", in about {progress.duration(outline.seconds_left)}." if outline.stages_left else ".")
    )
    # The stored runs come first, so that a study that is extended and then stopped still shows them.
    waiting = [any(not _stored(node, folder) for node in nodes) for _, nodes in runs]
    for index in sorted(range(len(runs)), key=waiting.__getitem__):
        arm, nodes = runs[index]
        if index in lost:
            continue
        for node in nodes:
            if _stored(node, folder):
                continue
            trained += 1
            about = f"{node.stage.name}, seed {node.seed}{_varied(arm, runs)}"
            progress.note(f"Stage {trained} of {outline.stages_left}: {about}")
            try:
                train_stage(node, material, folder.stages)
            except Diverged:
                failed = [one for one, path in runs if node.key in {each.key for each in path}]
                lost.update(place for place, (one, _) in enumerate(runs) if one in failed)
                material.warnings.add(
                    f"The loss is not finite in {about}, so its arm is left out. Lower its lr."
                )
                break
        else:
            finished[index] = examiner.run(arm, nodes)
            if waiting[index]:
                store()
    if not finished.keys() - lost:
        raise RunError("The loss is not finite in every arm. Lower the stages' lr.")
    if others := folder.stored_keys() - {node.key for _, nodes in runs for node in nodes}:
        progress.note(
            f"Not in this plan, so kept and not reported: {formats.count(len(others), 'stored stage')}."
        )
    result = store()
    write_text(folder.report, render_study(result))
    return result


def _varied(arm: Arm, runs: Runs) -> str:
    return "".join(
        f", {name} {value}"
        for name, value in arm.values.items()
        if any(other.values.get(name) != value for other, _ in runs)
    )
