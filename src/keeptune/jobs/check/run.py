"""`keeptune check`: what a fine-tune forgot, whatever tool made it."""

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder, tokenizer_digest
from keeptune.inputs.reader import Reader, Source
from keeptune.jobs.check.harness import Harness, TaskScores, open_harness, pair_tasks
from keeptune.jobs.check.served import ServedCheck
from keeptune.jobs.check.settings import ComparisonSettings
from keeptune.jobs.check.stress import StressRun, open_stress
from keeptune.measure.probes import LongContext, NothingToMeasure, Probe, builtin_probes, tokens_of
from keeptune.measure.scoring import Retokenization
from keeptune.models import quantisation
from keeptune.models.objectives import CausalLM, TokenObjective
from keeptune.models.placement import Placement, choose_placement
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.run import render_page
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import Fault, Result, RunData
from keeptune.seeds import short_hash
from keeptune.setup import defaults
from keeptune.setup.faults import adapter_faults, precision_faults, shared_tokenizer, unchanged_faults
from keeptune.setup.measurement import Measurement
from keeptune.setup.memory import GIB, stored_bytes
from keeptune.setup.rows import (
    label_encoder,
    objective_for,
    read_probes,
    require_known_tokens,
    require_one_kind,
    require_something_to_keep,
    share_labels,
)
from keeptune.setup.run import guarded, open_run
from keeptune.setup.serving import context_faults, generation_settings, running_on_faults, serving_faults
from keeptune.setup.settings import Config, build
from keeptune.setup.sources import (
    ProbeFile,
    ProbeSources,
    Prompts,
    PromptSource,
    open_probe_files,
    open_prompts,
)

_PROBE_TOKENS_ON_CPU, _PROBE_TOKENS_ON_GPU = 8192, 65536


@dataclass(frozen=True)
class _Plan:
    """What is settled and checked before any weights are read."""

    base: ModelSource
    tuned: ModelSource
    measurement: Measurement
    translation: Retokenization | None  # the probes under the tuned model's own tokenizer, if that differs
    objective: TokenObjective
    harness: Harness | None
    stress: StressRun | None
    served: ServedCheck | None
    chosen: dict[str, Any]  # the settings that have automatic values
    faults: list[Fault]
    warnings: progress.Warnings


def check(
    base: ModelLike,
    tuned: ModelLike,
    *,
    out: str | os.PathLike[str] | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    prompts: PromptSource = None,
    lm_eval: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    lm_eval_limit: int | None = None,
    served: str | None = None,
    served_model: str | None = None,
    stress: Source | None = None,
    stress_steps: int | None = None,
    four_bit: bool | None = None,
    probe_tokens: int | None = None,
    max_length: int | None = None,
    budget: str | float | None = None,
    strict: bool | None = None,
    text: bool | None = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> Result:
    """Compare `tuned` with `base`. With `out`, also write the scores and a report to that folder.

    The arguments are the command's flags. Going over a budget is no error: see `result.budget.passed`.
    """
    arguments = dict(locals())
    with guarded():
        settings = build(ComparisonSettings, config, arguments)
        if settings.probe_tokens == 0:
            raise InputError("--probe-tokens 0 turns measuring off, and leaves nothing to check.")
        folder = None if out is None else RunFolder(out)
        if folder:
            folder.require_ours_or_empty()
            if settings.served and folder.finished:
                raise InputError(f"{out} holds a finished run, and a server can change. Choose a new --out.")
        files = open_probe_files(eval_learn, eval_keep, settings)
        asked = open_prompts(prompts, settings)
        stress_data = open_stress(stress, files, settings)
        old = ModelSource(base, settings.trust_remote_code, tokenizer, four_bit=settings.four_bit)
        new = ModelSource(tuned, settings.trust_remote_code, tokenizer, base=old)
        if settings.four_bit and not new.adapter:  # an adapter goes on the base, which has four bits
            new = ModelSource(tuned, settings.trust_remote_code, tokenizer, base=old, four_bit=True)
        plan = _make_plan(old, new, files, asked, stress_data, settings, generations=bool(folder))
        if folder is None:
            return _compare(plan).result

        readers = {f"{file.role} probe {file.name}": file.reader for file in files}
        readers |= {"stress data": stress_data} if stress_data else {}
        digests = {role: reader.digest() for role, reader in readers.items()} | _digests(plan)
        resolved = settings.model_dump(mode="json") | plan.chosen
        names = [*old.names, *new.names, *(reader.name for reader in readers.values())]
        paths = Paths([*names, *settings.lm_eval, *named_in(resolved)])
        with open_run(folder, "check", settings.identity(), resolved, digests, paths):
            if not folder.finished:
                run = _compare(plan)
                run = run.model_copy(update={"result": paths.out_of(run.result)})
                folder.finish(run, render_page(run, text=settings.text))
            return folder.result()


def _make_plan(
    old: ModelSource,
    new: ModelSource,
    files: list[ProbeFile],
    prompts: Prompts | None,
    stress_data: Reader | None,
    settings: ComparisonSettings,
    generations: bool,
) -> _Plan:
    require_one_kind(old, new)
    tokenizer, faults = shared_tokenizer(old, new)
    placement, warnings = choose_placement(settings.device, settings.precision), progress.Warnings()
    if not (stress_data or old.loaded or new.loaded):
        placement = _with_room(placement, old)
    if new.four_bit:
        warnings.add(
            "Each model is rounded to 4 bits on its own, which can hide a small update or add to it. "
            "An adapter, or a check without --4bit, is measured exactly."
        )
    encoder = Encoder(tokenizer, settings.system, settings.prompt_separator)
    if old.labels:
        if settings.lm_eval or not files:
            raise InputError(
                "Classifiers are compared on your own rows alone. Give --eval-keep, and no --lm-eval."
            )
        old, new = share_labels(old, new, warnings)
        encoder = label_encoder(old, settings, placement)

    context, cut = min(old.context_length, new.context_length), context_faults(old, new)
    length = min(defaults.max_length(settings.max_length, old, placement), context)
    usual = _PROBE_TOKENS_ON_CPU if placement.device.type == "cpu" else _PROBE_TOKENS_ON_GPU
    tokens = settings.probe_tokens or defaults.enough_probe_tokens(usual, length)
    long_context = LongContext(encoder, length, tokens, context, max(tokens, usual))
    probes = _file_probes(files, long_context, settings, bool(cut and not old.labels), warnings)
    probes += builtin_probes(encoder, context, tokens)
    require_something_to_keep(probes, settings.budget, warnings)
    measurement = Measurement(probes, encoder, settings, context, generations, prompts)
    used = {*tokens_of(probes), *(token for question in measurement.questions for token in question.ids)}
    for source in old, new:
        require_known_tokens(sorted(used), encoder, source)

    translation = measurement.translation(new)
    faults += cut + serving_faults(old, new, measurement, translation, warnings)
    harness = open_harness(settings.lm_eval, settings.lm_eval_limit) if settings.lm_eval else None
    objective, stress = objective_for(encoder, placement, settings.micro_batch_tokens), None
    chosen: dict[str, Any] = {"max_length": length, "probe_tokens": tokens}
    chosen |= {"precision": placement.precision, "device": placement.device.type}
    if stress_data:
        stress = StressRun(stress_data, new, measurement, objective, settings, tokens, warnings)
        chosen |= stress.resolved()
    served = ServedCheck(settings, measurement, translation, files, warnings) if settings.served else None
    return _Plan(
        old, new, measurement, translation, objective, harness, stress, served, chosen, faults, warnings
    )


def _with_room(placement: Placement, source: ModelSource) -> Placement:
    if quantisation.method_of(source.config) not in (None, quantisation.FOUR_BIT, *quantisation.EXPANDED):
        return placement  # its size is unknown
    four_bit = source.four_bit or source.needs_qlora
    size = stored_bytes(source.shell, placement.frozen_dtype.itemsize, four_bit)
    roomy = placement.holding(size)
    if roomy is None:
        cure = "Use more GPUs" if four_bit else "Add --4bit, use more GPUs"
        raise InputError(
            f"{source.name} takes {size / GIB:.1f} GiB, which the GPUs here do not have to spare. "
            f'{cure}, or set device = "cpu" in --config.'
        )
    if roomy.spread:
        progress.note(f"Each model takes {size / GIB:.1f} GiB, and is spread over {len(roomy.spread)} GPUs.")
    return roomy


def _file_probes(
    files: Sequence[ProbeFile],
    long_context: LongContext,
    settings: ComparisonSettings,
    cut: bool,
    warnings: progress.Warnings,
) -> list[Probe]:
    room, probes = 0 if settings.max_length else long_context.reach, []
    for file in files:
        try:
            probes += read_probes(
                [file], long_context.encoder, long_context.max_length, long_context.tokens, warnings, room
            )
        except NothingToMeasure as error:
            if not cut:
                raise
            # The fault is the model's, and the report must say so.
            warnings.add(str(error))
    return [*map(long_context.extended, probes)]


def _digests(plan: _Plan) -> dict[str, str]:
    """A finished folder must not answer for a model whose files have been changed since."""
    digests: dict[str, str] = {}
    for side, source in ("base", plan.base), ("tuned", plan.tuned):
        digests |= {f"{side} model": source.digest, f"{side} tokenizer": tokenizer_digest(source.tokenizer)}
    if (old := generation_settings(plan.base)) != (new := generation_settings(plan.tuned)):
        digests["change of generation settings"] = short_hash([old, new])
    if plan.translation:
        digests["tuned tokenizer's rules"] = short_hash(plan.translation.encoder.fingerprint())
    if plan.measurement.prompts:
        digests["prompts file"] = plan.measurement.prompts.digest()
    if plan.harness:
        digests["lm-eval task list"] = plan.harness.digest()
    return digests


def _compare(plan: _Plan) -> RunData:
    """One model in memory at a time; the tuned one first, since that is the one that may not load."""
    base, tuned, measurement, placement = plan.base, plan.tuned, plan.measurement, plan.objective.placement
    # Training needs the most memory, so if it fails it should do so before the measuring.
    stressed = plan.stress.run() if plan.stress else None
    gc.collect()
    model = tuned.load(placement)
    if plan.served and not plan.translation:  # cached, since one model is checked on server after server
        after = measurement.read_base(tuned, model, _fitted(plan.objective, model), "the tuned model")
    else:
        after = measurement.read(model, _fitted(plan.objective, model), "the tuned model", plan.translation)
    tasks_after = _run_tasks(plan, model, (plan.translation or measurement).encoder, "the tuned model")
    del model
    gc.collect()

    model = base.load(placement)
    objective = _fitted(plan.objective, model)
    before = measurement.read_base(base, model, objective)
    tasks_before = _run_tasks(plan, model, measurement.encoder, "the base model")
    faults = [
        *plan.faults,
        *running_on_faults(before, after),
        *adapter_faults(base, tuned),
        *precision_faults(base, tuned, model, objective, measurement.probes, before.scores, plan.warnings),
        *unchanged_faults(tuned, before.scores, after.scores),
    ]
    run = measurement.run_data(
        before,
        after,
        faults,
        lm_eval=pair_tasks(tasks_before, tasks_after, plan.harness.groups if plan.harness else {}),
        command="check",
        base=base.address,
        tuned=tuned.address,
        warnings=plan.warnings,
    )
    run = plan.served.added_to(run, before, after) if plan.served else run
    return stressed.added_to(run, after.scores, measurement.encoder) if stressed else run


def _fitted(objective: TokenObjective, model: Any) -> TokenObjective:
    fitted = objective.fitted(model)
    # Generating from trees rearranges the keys and values of all blocks, which must be on one device.
    return replace(fitted, reach=0) if objective.placement.spread and isinstance(fitted, CausalLM) else fitted


def _run_tasks(plan: _Plan, model: Any, encoder: Encoder, label: str) -> dict[str, TaskScores]:
    if plan.harness is None:
        return {}
    context = plan.measurement.context_length
    return plan.harness.run(model, encoder.tokenizer, plan.objective.placement, context, label)
