"""`keeptune sweep`: methods compared on the user's data, each at several learning rates and strengths."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Sources
from keeptune.jobs.sweep import selection
from keeptune.jobs.sweep.plan import (
    FEWEST_STEPS,
    SWEEP_ONLY,
    fits_in_time,
    make_method,
    members,
    plan_arms,
    read_request,
    steps_that_fit,
    time_for_all,
)
from keeptune.jobs.sweep.records import COMMAND, Arm, Shared, SweepFolder, SweepResult
from keeptune.jobs.sweep.report import render_sweep, results_csv
from keeptune.jobs.sweep.runner import Runner
from keeptune.jobs.tune.inputs import Inputs, earlier_sources, open_method_files
from keeptune.jobs.tune.plan import make_plan
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.formats import count
from keeptune.runs.atomic import remove_folder, write_text
from keeptune.setup.chat_template import with_chat_template
from keeptune.setup.defaults import dpo_learning_rate
from keeptune.setup.run import guarded, open_run
from keeptune.setup.settings import Config
from keeptune.setup.sources import ProbeSources, open_data, open_probe_files
from keeptune.train.method import Method


def sweep(
    model: ModelLike,
    data: Sources,
    out: str | os.PathLike[str],
    *,
    method: str | Sequence[str] | None = None,
    time: str | float | None = None,
    budget: str | float | None = None,
    strict: bool | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    earlier_data: Sources | None = None,
    lora: int | None = None,
    adapter: bool | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lr: float | None = None,
    beta: float | None = None,
    sft_weight: float | None = None,
    chosen_only: bool | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    log: str | Sequence[str] | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    probe_tokens: int | None = None,
    text: bool | None = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> SweepResult:
    """Run `tune` with each method at several learning rates and strengths, and recommend one run.

    `time` is text such as "30m", or seconds, and counts every call on the folder `out`. `lr` is the centre
    of the learning rates, and "a+b" is a stack. Called again with more time or more methods, it adds arms
    and repeats none. An arm that fails is listed in the result. Raises InputError or RunError.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        stacks, settings = read_request(config, arguments)
        folder = SweepFolder(out)
        folder.require_ours_or_empty()
        earlier = folder.manifest().settings if folder.holds_sweep and folder.used else {}
        # Methods are only ever added: one that this call does not name stays as it was.
        tables = folder.whole_tables(earlier.get("methods", {})) | {
            name: settings.methods.get(name, {}) for name in members(stacks)
        }
        stacks = list(dict.fromkeys([*earlier.get("method", []), *stacks]))
        methods = [make_method(name, table, config) for name, table in tables.items()]
        inputs = Inputs(
            data=open_data(data, settings, settings.group_by),
            probes=open_probe_files(eval_learn, eval_keep, settings),
            method_files=open_method_files(methods, settings),
            model=with_chat_template(
                ModelSource(model, settings.trust_remote_code, tokenizer), settings.chat_template
            ),
            earlier=earlier_sources(earlier_data),
        )
        runner = Runner(model, data, eval_learn, eval_keep, tokenizer, settings, tables, folder, earlier_data)

        # The folder is compared on the methods that it already has, so that a new one is no difference.
        known = [one for one in methods if not earlier or one.name in earlier["methods"]]
        fingerprints, paths = _fingerprints(methods), runner.paths
        requested, digests = _identity(runner, inputs, known, folder.comparable(fingerprints))
        resolved = settings.model_dump(mode="json") | {"method": stacks, "methods": tables}
        with open_run(folder, COMMAND, requested, resolved, digests, paths) as manifest:
            result = folder.sweep() if folder.finished else _new_sweep(runner, inputs, methods, stacks)
            requested, digests = _identity(runner, inputs, methods, fingerprints)
            resolved |= result.shared.model_dump()
            grown = manifest.model_copy(
                update={"requested": requested, "settings": resolved, "inputs": digests}
            )
            folder.describe(paths.manifest_for(folder, grown), tables)
            return _run_arms(runner, result, stacks)


def _fingerprints(methods: list[Method]) -> dict[str, str]:
    found: dict[str, str] = {}
    for method in methods:
        with suppress(InputError):  # it fails that method's arms, and not the sweep
            found |= method.fingerprints()
    return found


def _identity(
    runner: Runner, inputs: Inputs, methods: list[Method], fingerprints: dict[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings and the hashes of inputs that tell this sweep from another, as far as `methods` go."""
    requested = {key: value for key, value in runner.settings.identity().items() if key not in SWEEP_ONLY}
    requested |= {f"methods.{one.name}": table for one in methods if (table := runner.tables[one.name])}
    others = inputs.method_files.keys() - {role for one in methods for role in one.files()}
    return requested, {role: one for role, one in inputs.digests.items() if role not in others} | fingerprints


def _new_sweep(runner: Runner, inputs: Inputs, methods: list[Method], stacks: Sequence[str]) -> SweepResult:
    """Make `tune`'s automatic choices once, with room in memory for the most demanding method."""
    settings = runner.settings
    plan = make_plan(inputs, settings.model_copy(update={"budget": None, "strict": False}), methods, {})
    for role, measure in ("learn", "learning"), ("keep", "forgetting"):
        if not any(probe.role == role for probe in plan.probes):
            raise InputError(f"A sweep must measure {measure}, and has no rows to. Give --eval-{role} FILE.")
    shared = Shared(**{name: getattr(plan, name) for name in Shared.model_fields})
    progress.note("\nPilot: a few steps, to time this machine and to measure the base model.")
    pilot = runner.pilot(shared)
    if not (settings.steps or settings.epochs):
        steps = steps_that_fit(pilot, settings.time, len(stacks), plan.steps)
        follows_steps = plan.beta and not settings.lr
        lr = dpo_learning_rate(plan.base, plan.lora, steps, methods) if follows_steps else shared.lr
        shared = shared.model_copy(update={"steps": steps, "lr": lr})
        progress.note(_steps_note(steps))
    return SweepResult(
        base=inputs.model.address,
        data=plan.examples.corpus.name,
        shared=shared,
        pilot=pilot,
        allowance=settings.time,
        arms=[],
        warnings=plan.warnings,
    )


def _run_arms(runner: Runner, sweep: SweepResult, stacks: Sequence[str]) -> SweepResult:
    planned = plan_arms(stacks, sweep.shared.lr, runner.tables)
    # An arm whose folder was deleted is run again. One that a later release would not plan is kept.
    earlier = {
        arm.name: arm
        for arm in sweep.arms
        if (runner.folder.arm(arm.name).finished if arm.status == "done" else arm.seconds or arm.error)
    }
    arms = [earlier.pop(arm.name, arm) for arm in planned] + list(earlier.values())
    asked = {"arms": arms, "allowance": runner.settings.time, "budget": runner.settings.budget}
    sweep = _judge_and_store(runner, sweep.model_copy(update=asked))
    for number, arm in enumerate(arms, 1):
        if arm.status != "not run" and not arm.retry:
            continue
        # Skipping to a cheaper arm would give some methods more tries than others.
        if not fits_in_time(arm, sweep):
            break
        spent = f"{progress.duration(sweep.seconds)} of {progress.duration(sweep.allowance)} spent"
        progress.note(f"\nArm {number} of {len(arms)}, {spent}: {arm.label}")
        sweep = _judge_and_store(runner, runner.run(arm, sweep))
    return sweep


def _judge_and_store(runner: Runner, sweep: SweepResult) -> SweepResult:
    """Pick the best arm so far, write the result, table and report, and delete the other arms' models."""
    folder, strict = runner.folder, runner.settings.strict

    def judged(arm: Arm) -> Arm:
        if arm.status != "done":
            return arm
        return selection.with_figures(arm, folder.arm(arm.name).result(), sweep.budget, strict)

    arms = selection.with_frontier([judged(arm) for arm in sweep.arms])
    advice = selection.recommend(arms, sweep.budget, strict, lambda arm: runner.command(arm, sweep.shared))
    if advice and (model := folder.arm(advice.arm).model).is_dir():
        advice = advice.model_copy(update={"model": str(model.absolute())})
    sweep = sweep.model_copy(update={"arms": arms, "recommendation": advice})
    sweep = sweep.model_copy(update={"notes": _notes(runner, sweep)})
    stored = folder.store(sweep, runner.paths)
    for arm in arms:
        # Where the pick has moved back to an arm with no model, the last pick's is all that the user has.
        if arm.status != "not run" and arm != sweep.recommended and (not advice or advice.model):
            remove_folder(folder.arm(arm.name).model)
    write_text(folder.table, results_csv(stored, text=runner.settings.text))
    write_text(folder.report, render_sweep(stored, text=runner.settings.text))
    return stored.model_copy(update={"recommendation": advice})


def _notes(runner: Runner, sweep: SweepResult) -> list[str]:
    notes = []
    if not (runner.settings.steps or runner.settings.epochs):
        notes.append(_steps_note(sweep.shared.steps))
    if waiting := sweep.with_status("not run"):
        minutes = math.ceil(time_for_all(sweep) / 60)
        notes.append(
            f"{count(len(waiting), 'arm')} of {len(sweep.arms)} did not run. The same command with "
            f"--time {minutes}m should be about enough for all, and repeats none."
        )
    if sweep.seconds > sweep.allowance:
        notes.append(
            f"The sweep has taken {progress.duration(sweep.seconds)}, more than the "
            f"{progress.duration(sweep.allowance)} allowed: the first arm always runs, and none is cut short."
        )
    if runner.from_memory:
        notes.append("Some inputs were Python objects. Save them, and put their paths in the command.")
    return notes


def _steps_note(steps: int) -> str:
    return (
        f"With no --steps, every arm takes {count(steps, 'step')}: an estimate of what lets each method be "
        f"tried more than once, between {FEWEST_STEPS} and tune's own default. "
        "A longer run may want a lower learning rate."
    )
