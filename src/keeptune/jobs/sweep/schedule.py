"""Starting a sweep, running its arms in order, and storing what is known after each."""

import math
from collections.abc import Sequence

from keeptune import progress
from keeptune.errors import InputError
from keeptune.jobs.sweep import selection, time_budget
from keeptune.jobs.sweep.arms import plan_arms
from keeptune.jobs.sweep.records import Arm, Shared, SweepResult
from keeptune.jobs.sweep.report import render_sweep, results_csv
from keeptune.jobs.sweep.runner import Runner
from keeptune.jobs.tune.inputs import Inputs
from keeptune.jobs.tune.plan import make_plan
from keeptune.reporting.formats import count
from keeptune.runs.atomic import remove_folder, write_text
from keeptune.train.method import Method


def begin(runner: Runner, inputs: Inputs, methods: list[Method], stacks: Sequence[str]) -> SweepResult:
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
        steps = time_budget.steps_that_fit(pilot, settings.time, len(stacks), plan.steps)
        shared = shared.model_copy(update={"steps": steps})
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


def carry_on(runner: Runner, sweep: SweepResult, stacks: Sequence[str]) -> SweepResult:
    planned = plan_arms(stacks, sweep.shared.lr, runner.tables)
    # An arm whose folder was deleted is run again. One that a later release would not plan is kept.
    earlier = {
        arm.name: arm
        for arm in sweep.arms
        if (runner.folder.arm(arm.name).finished if arm.status == "done" else arm.seconds or arm.error)
    }
    arms = [earlier.pop(arm.name, arm) for arm in planned] + list(earlier.values())
    asked = {"arms": arms, "allowance": runner.settings.time, "budget": runner.settings.budget}
    sweep = _conclude(runner, sweep.model_copy(update=asked))
    for number, arm in enumerate(arms, 1):
        if arm.status != "not run" and not arm.retry:
            continue
        # Going on to a cheaper arm would give some methods more tries than others.
        if not time_budget.fits(arm, sweep):
            break
        spent = f"{progress.duration(sweep.seconds)} of {progress.duration(sweep.allowance)} spent"
        progress.note(f"\nArm {number} of {len(arms)}, {spent}: {arm.label}")
        sweep = _conclude(runner, runner.run(arm, sweep))
    return sweep


def _conclude(runner: Runner, sweep: SweepResult) -> SweepResult:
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
        minutes = math.ceil(time_budget.time_for_all(sweep) / 60)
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
        f"tried more than once, between {time_budget.FEWEST_STEPS} and tune's own default. "
        "A longer run may want a lower rate."
    )
