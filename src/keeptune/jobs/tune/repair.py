"""`keeptune repair`: bring a model that forgot within a budget, and keep what it learned."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.errors import InputError, listed
from keeptune.inputs.batch import Batch
from keeptune.inputs.reader import Sources
from keeptune.jobs.tune.estimate import announce
from keeptune.jobs.tune.history import stages_of
from keeptune.jobs.tune.inputs import (
    Inputs,
    Request,
    chosen_methods,
    earlier_sources,
    open_method_files,
    open_request,
    tune_settings,
)
from keeptune.jobs.tune.plan import Plan, make_plan
from keeptune.jobs.tune.results import export_model, finished_result, measure_run, write_results
from keeptune.jobs.tune.run import started, with_shared_system
from keeptune.jobs.tune.training import (
    Trained,
    budget_keeper,
    drift_eval,
    load_base,
    run_stage,
    settled_lr,
    stage_of,
    trainable,
)
from keeptune.measure.scoring import Scores, pair
from keeptune.measure.statistics import summarise_probes
from keeptune.measure.steering import Drift, DriftEval
from keeptune.methods.anchor.trimming import batches_ahead
from keeptune.methods.budget import largest_share
from keeptune.methods.observers import Logbook
from keeptune.methods.weight_averaging import depth_factors
from keeptune.models.migration import with_towers_of
from keeptune.models.modes import evaluating, shared_copy
from keeptune.models.objectives import Objective, Prediction, forward_kl, total_loss
from keeptune.models.placement import launcher_wants_fsdp
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.formats import count
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Edit, Repair, Result, Steering, TaskScore, perplexity_change
from keeptune.setup import defaults
from keeptune.setup.faults import adapter_faults, shared_tokenizer
from keeptune.setup.measurement import Curve, ModelOutputs, finite_scores
from keeptune.setup.rows import require_one_kind, share_labels
from keeptune.setup.run import guarded
from keeptune.setup.settings import Config
from keeptune.setup.sources import HELD_OUT, ProbeSources, open_data, open_probe_files
from keeptune.train.method import Method, Stage, prepare_stage

_ENOUGH = 0.98  # of the learning: an edit that keeps this much needs no distilling
_LEAST_SIZE = 0.05
Factors = dict[str, float]  # by parameter: the share of its update that is kept


@dataclass(frozen=True)
class _Repaired:
    trained: Trained
    edits: list[Edit]  # all that were tried
    before: ModelOutputs  # the base's
    scores: Scores  # these two are of the model that was to be repaired
    task: TaskScore | None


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
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = tune_settings(config, arguments)
        if settings.budget is None:
            raise InputError("repair needs to know how much may stay lost. Give it, as in --budget 2%.")
        if settings.method != ["anchor"] or settings.adapter:
            raise InputError("repair uses the anchor and saves a whole model. Remove method and adapter.")
        if settings.chat_template or settings.early_stopping:
            raise InputError("repair takes no chat_template or early_stopping. Remove them from the config.")
        if settings.fsdp or launcher_wants_fsdp():
            raise InputError("repair needs whole weights. Start it without FSDP.")
        methods = chosen_methods(settings, config)
        folder = RunFolder(out)
        folder.require_ours_or_empty()
        old = ModelSource(base, settings.trust_remote_code, tokenizer)
        broken = ModelSource(tuned, settings.trust_remote_code, tokenizer, base=old)
        require_one_kind(old, broken)
        old.tokenizer, faults = shared_tokenizer(old, broken)
        warnings = progress.Warnings()
        old, broken = share_labels(old, broken, warnings)
        inputs = Inputs(
            model=old,
            tuned=broken,
            data=open_data(data, settings, settings.group_by),
            probes=open_probe_files(eval_learn, eval_keep, settings),
            method_files=open_method_files(methods, settings),
            earlier=earlier_sources(earlier_data),
        )
        request = open_request("repair", folder, inputs, settings, methods)
        if folder.finished:
            return finished_result(request)

        plan = _plan(request, broken)
        plan.warnings[:0] = warnings
        with started(request, plan) as logbook:
            if not folder.finished:  # another command may have finished it meanwhile
                repaired = _repair(plan, broken.with_labels(plan.base.labels), folder, logbook)
                exported = export_model(plan, repaired.trained, folder, broken.tokenizer)
                exported.faults[:0] = [*faults, *adapter_faults(old, broken)]
                measured = measure_run(plan, repaired.trained, exported, folder, repaired.before)
                record = _record(plan, broken, repaired, measured.result)
                result = measured.result.model_copy(update={"repair": record})
                write_results(request, plan, measured.model_copy(update={"result": result}), logbook)
            return folder.result()


def _plan(request: Request, broken: ModelSource) -> Plan:
    settings = with_shared_system(request.settings, request.inputs, request.stored)
    if stages_of(broken.run) > stages_of(request.inputs.model.run) + 1:
        raise InputError(
            f"{broken.name} has earlier stages that BASE lacks, and a repair would undo what they "
            "taught. Give the run folder of the stage before as BASE. To drop those stages, pass TUNED/model."
        )
    plan = make_plan(request.inputs, settings, request.methods, request.stored, teachers=1)
    if not plan.steering:
        raise InputError(
            "The --eval-keep files are too small to steer by. Give one of 15 different rows or more."
        )
    if any(probe.name == HELD_OUT for probe in plan.probes):
        plan.warnings.add(
            "The model to repair may have been trained on the held-out rows, so part of its learning "
            "there may be memorising. --eval-learn takes rows that it never saw."
        )
    given = settings.steps or settings.epochs or request.stored
    return replace(
        plan, steps=plan.steps if given else defaults.distilling_steps(plan.steps), stops_early=False
    )


def _repair(plan: Plan, broken: ModelSource, folder: RunFolder, logbook: Logbook) -> _Repaired:
    assert plan.settings.budget is not None
    tuned = broken.load(plan.placement, plan.loaded_dtype, merge=True)
    base, objective = load_base(plan)
    tuned = with_towers_of(base, tuned)
    stage, drift = stage_of(plan, objective), drift_eval(plan, objective, base)
    search = EditSearch(base, tuned, objective, batches_ahead(stage), drift, plan.settings.budget)
    before = plan.measurement.read_base(plan.base, base, objective)
    scores = finite_scores(tuned, objective, plan.probes, "the model to repair")
    task = plan.measurement.task_score(before, tuned, objective)

    tried = search.run()
    # Shortening an update seldom restores a behaviour, so that is left to the anchor.
    edit = search.best(tried, answers=False)
    progress.note(f"The best weight edit is: {edit.name}. It keeps {edit.learning:.0%} of the learning.")
    trained = None
    if not search.within(edit) or edit.learning < _ENOUGH:
        # On the base: an edit has learned these rows already, so there a smaller step always wins.
        lr = plan.lr if plan.lr_settled else settled_lr(plan, trainable(plan, base, folder), stage, folder)
        methods = [Distil(tuned), *map(copy.copy, plan.methods)]
        methods.append(budget_keeper(plan, drift, methods, edit.drift.bound))
        model, stage = prepare_stage(
            trainable(plan, search.edited(edit.factors), folder), stage, methods, base
        )
        announce(plan, stage, base, lr)
        trained = run_stage(plan, model, stage, lr, folder, logbook)
        tried.append(search.evaluated(f"{edit.name}, then {count(plan.steps, 'step')} of distilling", model))
        del model, methods, stage

    best = search.best(tried)
    if trained is None or best is not tried[-1]:
        trained = None  # its model must go before another is built
        changes = {name: perplexity_change(change) for name, change in best.drift.changes.items()}
        steering = Steering(drift=changes, share=1, answers=best.drift.answers)
        curve = Curve(plan.probes, objective, plan.steps, plan.probe_tokens)
        trained = Trained(search.edited(best.factors), objective, [], curve, steering, plan.lr)
    return _Repaired(trained, [one.record(one is best) for one in tried], before, scores, task)


def _record(plan: Plan, broken: ModelSource, repaired: _Repaired, result: Result) -> Repair:
    items = pair(plan.probes, repaired.before.scores, repaired.scores, plan.language.encoder, text=False)
    probes, builtin = summarise_probes(plan.probes, items)
    learned = next((name for name, probe in probes.items() if probe.role == "learn"), None)
    gain = -probes[learned].change if learned else 0.0
    return Repair(
        source=broken.address,
        probes=probes,
        builtin=builtin,
        task=repaired.task,
        edits=repaired.edits,
        learning_kept=-result.probes[learned].change / gain if learned and gain > 0 else None,
    )


@dataclass(frozen=True)
class Candidate:
    name: str
    factors: Factors
    learning: float
    drift: Drift

    def record(self, chosen: bool) -> Edit:
        drift = perplexity_change(self.drift.worst)
        return Edit(name=self.name, learning=self.learning, drift=drift, chosen=chosen)


class EditSearch:
    """Learning is read on `batches` of the new data, and drift on the steering rows, not on probes."""

    def __init__(
        self,
        base: Any,
        tuned: Any,
        objective: Objective,
        batches: Sequence[Batch],
        drift_eval: DriftEval,
        limit: float,
    ) -> None:
        self._old = dict(base.named_parameters(remove_duplicate=False))
        self._tuned, self._objective, self._batches, self._drift_eval = tuned, objective, batches, drift_eval
        self._limit = math.log1p(limit)
        shapes = {name: weight.shape for name, weight in self._old.items()}
        if other := [name for name, weight in tuned.named_parameters() if shapes.get(name) != weight.shape]:
            raise InputError(
                f"The two models differ in shape ({listed(other)}), so their weights cannot be mixed. "
                "Give the model that it was tuned from; if tokens were added, resize it and save it again."
            )
        self._before = total_loss(base, objective, batches)
        self._gain = self._before - total_loss(tuned, objective, batches)
        if not self._gain > 0:
            raise InputError(
                "The tuned model is no better than the base on the data, so there is no learning to keep. "
                "Give the data that it was tuned on, and BASE before TUNED."
            )

    def edited(self, factors: Factors) -> Any:
        model = shared_copy(self._tuned)
        for name, weight in model.named_parameters():
            weight.data = torch.lerp(self._old[name].to(weight), weight.data, factors.get(name, 1.0))
        return model

    def evaluated(self, name: str, model: Any, factors: Factors | None = None) -> Candidate:
        learning = (self._before - total_loss(model, self._objective, self._batches)) / self._gain
        return Candidate(name, factors or {}, learning, self._drift_eval.read(model))

    def _excess(self, candidate: Candidate, answers: bool = True) -> float:
        return max(candidate.drift.bound / max(self._limit, 1e-9), answers * candidate.drift.excess)

    def within(self, candidate: Candidate) -> bool:
        return self._excess(candidate) <= 1

    def best(self, candidates: Sequence[Candidate], answers: bool = True) -> Candidate:
        """The most learning within the budget, or failing that the nearest to it."""
        return max(candidates, key=lambda one: (-max(1.0, self._excess(one, answers)), one.learning))

    def run(self) -> list[Candidate]:
        tried = [self.evaluated("unchanged", self._tuned)]
        if self._excess(tried[0], answers=False) <= 1:
            return tried
        families = list(self._families())
        with progress.bar("Trying weight edits", len(families)) as advance:
            for label, factors_at in families:
                size, _ = largest_share(
                    partial(self._drift_at, factors_at), tried[0].drift, self._limit, _LEAST_SIZE
                )
                tried.append(
                    self.evaluated(label.format(size), self.edited(factors_at(size)), factors_at(size))
                )
                advance(1)
        return tried

    def _drift_at(self, factors_at: Callable[[float], Factors], size: float) -> Drift:
        return self._drift_eval.read(self.edited(factors_at(size)), answers=False)

    def _families(self) -> Iterator[tuple[str, Callable[[float], Factors]]]:
        """Each runs from the base at size 0 to the tuned model at size 1."""
        names = [name for name, _ in self._tuned.named_parameters()]
        yield "weight averaging, {:.0%} of the update", lambda size: dict.fromkeys(names, size)

        def by_depth(size: float) -> Factors:
            spread = min(size, 1 - size)
            return depth_factors(names, size - spread, 2 * spread)

        with suppress(InputError):  # a model of one block has no depth
            by_depth(0.5)
            yield "LiNeS, {:.0%} of the update at middle depth", by_depth


class Distil(Method):
    """The task loss becomes the mean over targets of KL(teacher || model)."""

    name = "distil"

    def __init__(self, teacher: nn.Module) -> None:
        super().__init__()
        self._teacher = teacher

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._stage = stage
        return model

    def overhead(self) -> float:
        assert self._stage.language
        return 0.25 * self._stage.language.tokens_per_step

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        with evaluating(self._teacher):
            teacher = self._stage.objective.logits(self._teacher, batch).log_softmax(-1)
        return forward_kl(teacher, prediction.logits)
