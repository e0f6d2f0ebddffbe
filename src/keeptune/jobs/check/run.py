"""`keeptune check`: what a fine-tune forgot, whatever tool made it."""

import gc
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder, tokenizer_digest
from keeptune.inputs.reader import Source
from keeptune.jobs.check.harness import Harness, open_harness
from keeptune.jobs.check.lm_eval_scores import TaskScores, pair_tasks
from keeptune.jobs.check.settings import ComparisonSettings
from keeptune.jobs.check.stress import StressRun, open_stress
from keeptune.measure.depth import Depth
from keeptune.measure.probes import NothingToMeasure, Probe, builtin_probes, tokens_of
from keeptune.measure.translation import Translation
from keeptune.models.objectives import TokenObjective
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.page import render_page
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import Fault, Manifest, Result, RunData
from keeptune.seeds import short_hash
from keeptune.setup import defaults
from keeptune.setup.checks import read_probes, require_known_tokens, require_something_to_keep
from keeptune.setup.encoding import label_encoder, objective_for, require_one_kind, share_labels
from keeptune.setup.faults import adapter_faults, precision_faults, unchanged_faults
from keeptune.setup.measurement import Measurement
from keeptune.setup.prompts import PromptSource
from keeptune.setup.run import guarded, versions
from keeptune.setup.serving import context_faults, generation_settings, running_on_faults, serving_faults
from keeptune.setup.settings import Config, build
from keeptune.setup.sources import ProbeFile, ProbeSources, open_probe_files, open_prompts
from keeptune.setup.tokenizers import shared_tokenizer

_PROBE_TOKENS_ON_CPU, _PROBE_TOKENS_ON_GPU = 8192, 65536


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
    stress: Source | None = None,
    stress_steps: int | None = None,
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
    arguments = {key: value for key, value in locals().items() if key in ComparisonSettings.model_fields}
    with guarded():
        settings = build(ComparisonSettings, config, arguments)
        if settings.probe_tokens == 0:
            raise InputError("--probe-tokens 0 turns measuring off, and leaves nothing to check.")
        folder = None if out is None else RunFolder(out)
        if folder:
            folder.require_ours_or_empty()
        files = open_probe_files(eval_learn, eval_keep, settings)
        asked = open_prompts(prompts, settings)
        stress_data = open_stress(stress, files, settings)
        old = ModelSource(base, settings.trust_remote_code, tokenizer)
        new = ModelSource(tuned, settings.trust_remote_code, tokenizer, base=old)
        require_one_kind(old, new)
        shared, faults = shared_tokenizer(old, new)
        placement = choose_placement(settings.device, settings.precision)
        warnings = progress.Warnings()
        encoder = Encoder(shared, settings.system, settings.prompt_separator)
        if old.labels:
            if settings.lm_eval or not files:
                raise InputError(
                    "Classifiers are compared on your own rows alone. Give --eval-keep, and no --lm-eval."
                )
            old, new = share_labels(old, new, warnings)
            encoder = label_encoder(old, settings, placement)

        shorter = min(old, new, key=lambda source: source.context_length)
        cut = context_faults(old, new)
        length = min(defaults.max_length(settings.max_length, old, placement), shorter.context_length)
        usual = _PROBE_TOKENS_ON_CPU if placement.device.type == "cpu" else _PROBE_TOKENS_ON_GPU
        tokens = settings.probe_tokens or defaults.roomy(usual, length)
        depth = Depth(encoder, length, tokens, shorter.context_length, max(tokens, usual))
        probes = _file_probes(files, depth, settings, bool(cut and not old.labels), warnings)
        probes += builtin_probes(encoder, shorter.context_length, tokens)
        require_something_to_keep(probes, settings.budget, warnings)
        measurement = Measurement(probes, encoder, settings, shorter.context_length, bool(folder), asked)
        used = {*tokens_of(probes), *(token for question in measurement.questions for token in question.ids)}
        for source in old, new:
            require_known_tokens(sorted(used), encoder, source)
        own = measurement.translation(new)
        faults += cut + serving_faults(old, new, measurement, own, warnings)
        harness = open_harness(settings.lm_eval, settings.lm_eval_limit) if settings.lm_eval else None
        objective = objective_for(
            encoder, placement, settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
        )
        stress_run = (
            StressRun(stress_data, new, measurement, objective, settings, tokens, warnings)
            if stress_data
            else None
        )
        compare = partial(
            _compare, old, new, measurement, own, harness, stress_run, objective, faults, warnings
        )
        if folder is None:
            return compare().result

        digests = {f"{file.role} probe {file.name}": file.reader.digest() for file in files}
        digests |= {"prompts file": asked.digest()} if asked else {}
        digests |= {"lm-eval task list": harness.digest()} if harness else {}
        digests |= {"stress data": stress_data.digest()} if stress_data else {}
        digests |= _serving_digests(old, new, own)
        chosen = {"max_length": length, "probe_tokens": tokens, "precision": placement.precision}
        chosen |= stress_run.resolved() if stress_run else {}
        manifest = Manifest(
            command="check",
            requested=settings.identity(),
            settings=settings.model_dump(mode="json") | chosen | {"device": placement.device.type},
            inputs=digests
            | {"base model": old.digest, "tuned model": new.digest}
            | {
                "base tokenizer": tokenizer_digest(old.tokenizer),
                "tuned tokenizer": tokenizer_digest(new.tokenizer),
            },
            versions=versions(),
        )
        readers = filter(None, [*(file.reader for file in files), stress_data])
        names = [*old.names, *new.names, *(reader.name for reader in readers)]
        paths = Paths([*names, *settings.lm_eval, *named_in(settings.model_dump())])
        with folder.claimed(paths.manifest_for(folder, manifest)):
            if not folder.finished:
                evidence = compare()
                evidence = evidence.model_copy(update={"result": paths.out_of(evidence.result)})
                folder.finish(evidence, render_page(evidence, text=settings.text))
            return folder.result()


def _file_probes(
    files: Sequence[ProbeFile],
    depth: Depth,
    settings: ComparisonSettings,
    cut: bool,
    warnings: progress.Warnings,
) -> list[Probe]:
    room, probes = 0 if settings.max_length else depth.reach, []
    for file in files:
        try:
            probes += read_probes([file], depth.encoder, depth.max_length, depth.tokens, warnings, room)
        except NothingToMeasure as error:
            if not cut:
                raise
            # The fault is the model's, and the report must say so.
            warnings.add(str(error))
    return [*map(depth.deepened, probes)]


def _serving_digests(base: ModelSource, tuned: ModelSource, own: Translation | None) -> dict[str, str]:
    """A finished folder must not answer for a model whose files have been changed since."""
    old, new = generation_settings(base), generation_settings(tuned)
    digests = {"change of generation settings": short_hash([old, new])} if old != new else {}
    return digests | ({"tuned tokenizer's rules": short_hash(own.encoder.fingerprint())} if own else {})


def _compare(
    base: ModelSource,
    tuned: ModelSource,
    measurement: Measurement,
    own: Translation | None,
    harness: Harness | None,
    stress_run: StressRun | None,
    objective: TokenObjective,
    faults: list[Fault],
    warnings: progress.Warnings,
) -> RunData:
    """One model in memory at a time; the tuned one first, since that is the one that may not load."""

    def run_tasks(model: Any, encoder: Encoder, label: str) -> dict[str, TaskScores]:
        if harness is None:
            return {}
        return harness.run(model, encoder.tokenizer, objective.placement, measurement.context_length, label)

    # Training needs the most memory, so if it fails it should do so before the measuring.
    stressed = stress_run.run() if stress_run else None
    gc.collect()
    model = tuned.load(objective.placement)
    after = measurement.read(model, objective.fitted(model), "the tuned model", own)
    tasks_after = run_tasks(model, own.encoder if own else measurement.encoder, "the tuned model")
    del model
    gc.collect()
    model = base.load(objective.placement)
    objective = objective.fitted(model)
    before = measurement.read_base(base, model, objective)
    tasks_before = run_tasks(model, measurement.encoder, "the base model")
    tasks = pair_tasks(tasks_before, tasks_after, harness.groups if harness else {})
    faults = [
        *faults,
        *running_on_faults(before, after),
        *adapter_faults(base, tuned),
        *precision_faults(base, tuned, model, objective, measurement.probes, before.scores, warnings),
        *unchanged_faults(tuned, before.scores, after.scores),
    ]
    evidence = measurement.evidence(
        before,
        after,
        faults,
        lm_eval=tasks,
        command="check",
        base=base.address,
        tuned=tuned.address,
        warnings=warnings,
    )
    return stressed.added_to(evidence, after.scores, measurement.encoder) if stressed else evidence
