"""`keeptune repair`: bring a model that forgot within a budget, and keep what it learned."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.combined import Sources
from keeptune.jobs.concluding import conclude
from keeptune.jobs.curve import Curve
from keeptune.jobs.earlier_data import earlier_sources
from keeptune.jobs.edits import EditSearch
from keeptune.jobs.encoding import require_one_kind
from keeptune.jobs.faults import adapter_faults
from keeptune.jobs.guard import guarded
from keeptune.jobs.measurement import Measurement, finite_scores
from keeptune.jobs.opened import Inputs
from keeptune.jobs.plan import Plan
from keeptune.jobs.running import chosen_methods, open_method_files, run_in, tune_settings
from keeptune.jobs.settings import Config, TuneSettings
from keeptune.jobs.sources import ProbeSources, open_data, open_probe_files
from keeptune.jobs.tokenizers import shared_tokenizer
from keeptune.jobs.tuning import (
    Trained,
    announce,
    budget_keeper,
    gauge_of,
    load_base,
    run_stage,
    stage_of,
    trainable,
    with_checked_rate,
)
from keeptune.measure.scoring import Scores, pair
from keeptune.measure.statistics import summarise_probes
from keeptune.methods.distil import Distil
from keeptune.methods.trimming import batches_ahead
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.formats import count
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Edit, Evidence, Repair, Result, Steering, TaskScore, perplexity_change
from keeptune.train.method import Method
from keeptune.train.stack import prepare_stack

_ENOUGH = 0.98  # of the learning: an edit that keeps this much needs no distilling


def repair(
    base: ModelLike,
    tuned: ModelLike,
    data: Sources,
    out: str | os.PathLike[str],
    *,
    budget: str | float | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    earlier_data: Sources | None = None,
    lora: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    log: str | Sequence[str] | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    probe_tokens: int | None = None,
    strict: bool | None = None,
    text: bool | None = None,
    keep_rows: bool | None = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> Result:
    """Bring `tuned`, a fine-tune of `base` on `data`, within `budget`, and write the new model to `out`.

    The arguments are the command's flags. Missing the budget is no error: see `result.budget.passed`.
    """
    arguments = {key: value for key, value in locals().items() if key in TuneSettings.model_fields}
    with guarded(), processes.together():
        settings = tune_settings(config, arguments, anchor_data)
        if settings.budget is None:
            raise InputError("repair needs to know how much may stay lost. Give it, as in --budget 2%.")
        if settings.method != ["anchor"] or settings.adapter:
            raise InputError("repair uses the anchor and saves a whole model. Remove method and adapter.")
        methods = chosen_methods(settings, config)
        folder = RunFolder(out)
        folder.require_ours_or_empty()
        old = ModelSource(base, settings.trust_remote_code, tokenizer)
        broken = ModelSource(tuned, settings.trust_remote_code, tokenizer, base=old)
        require_one_kind(old, broken)
        old.tokenizer, faults = shared_tokenizer(old, broken)
        inputs = Inputs(
            model=old,
            broken=broken,
            data=open_data(data, settings, settings.group_by),
            probes=open_probe_files(eval_learn, eval_keep, settings),
            method_files=open_method_files(methods, settings),
            earlier=earlier_sources(earlier_data),
        )

        def work(plan: Plan, measurement: Measurement) -> Evidence:
            trained, edits, scores, task = _mend(plan, old, broken, methods, measurement, folder)
            found = [*faults, *adapter_faults(old, broken)]
            evidence = conclude(plan, old, trained, measurement, folder, broken.tokenizer, found)
            record = _record(plan, broken, trained.before.scores, scores, task, edits, evidence.result)
            return evidence.model_copy(
                update={"result": evidence.result.model_copy(update={"repair": record})}
            )

        return run_in(folder, "repair", inputs, settings, methods, work)


def _mend(
    plan: Plan,
    source: ModelSource,
    broken: ModelSource,
    methods: list[Method],
    measurement: Measurement,
    folder: RunFolder,
) -> tuple[Trained, list[Edit], Scores, TaskScore | None]:
    """The repaired model, the edits that were tried, and the broken model's scores."""
    if not plan.steering:
        raise InputError(
            "The --eval-keep files are too small to steer by. Give one of 15 different rows or more."
        )
    assert plan.settings.budget is not None
    broken.labels = source.labels
    tuned = broken.load(plan.placement, plan.loaded_dtype, merge=True)
    base, objective = load_base(plan, source)
    stage, gauge = stage_of(plan, objective, base, methods), gauge_of(plan, objective, base, measurement)
    search = EditSearch(base, tuned, objective, batches_ahead(stage), gauge, plan.settings.budget)
    before = measurement.read_base(source, base, objective)
    scores = finite_scores(tuned, objective, plan.probes, "the model to repair")
    task = measurement.task_score(before, tuned, objective)

    tried = search.run()
    # Shortening an update seldom brings a habit back, so that is left to the anchor.
    edit = search.best(tried, answers=False)
    progress.note(f"The best weight edit is: {edit.name}. It keeps {edit.learning:.0%} of the learning.")
    trained = None
    if not search.within(edit) or edit.learning < _ENOUGH:
        if not plan.lr_settled:
            # On the base: an edit has learned these rows already, so there a smaller step always wins.
            plan = with_checked_rate(plan, trainable(plan, base, source.name), stage, folder)
        model = trainable(plan, search.edited(edit.factors), source.name)
        stack = [Distil(tuned), *map(copy.copy, methods)]
        stack.append(budget_keeper(plan, gauge, stack, edit.drift.bound))
        model = prepare_stack(model, stage, stack, plan.placement)
        announce(plan, stack, base, stage, measurement)
        trained = run_stage(plan, model, stage, stack, before, folder)
        tried.append(search.judged(f"{edit.name}, then {count(plan.steps, 'step')} of distilling", model))
        del model, stack

    best = search.best(tried)
    if trained is None or best is not tried[-1]:
        trained = None  # its model must go before another is built
        drift = {name: perplexity_change(change) for name, change in best.drift.changes.items()}
        curve = Curve(plan.probes, objective, plan.steps, plan.probe_tokens)
        trained = Trained(
            search.edited(best.factors),
            objective,
            before,
            [],
            curve,
            Steering(drift=drift, share=1, answers=best.drift.answers),
            plan.lr,
        )
    return trained, [candidate.record(candidate is best) for candidate in tried], scores, task


def _record(
    plan: Plan,
    broken: ModelSource,
    before: Scores,
    after: Scores,
    task: TaskScore | None,
    edits: list[Edit],
    result: Result,
) -> Repair:
    items = pair(plan.probes, before, after, plan.language.encoder, text=False)
    probes, builtin = summarise_probes(plan.probes, items)
    learned = next((name for name, probe in probes.items() if probe.role == "learn"), None)
    gain = -probes[learned].change if learned else 0.0
    return Repair(
        source=broken.address,
        probes=probes,
        builtin=builtin,
        task=task,
        edits=edits,
        learning_kept=-result.probes[learned].change / gain if learned and gain > 0 else None,
    )
