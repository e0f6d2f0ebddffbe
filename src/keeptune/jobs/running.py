"""What `tune` and `repair` do around their work: settle the methods, and start, resume or find the run."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Reader
from keeptune.jobs.finishing import finish
from keeptune.jobs.guard import versions
from keeptune.jobs.lineage import bring_rows_into
from keeptune.jobs.measurement import Measurement, sample_of
from keeptune.jobs.opened import Inputs
from keeptune.jobs.plan import RESOLVED, Plan, make_plan
from keeptune.jobs.settings import Config, TuneSettings, build, with_anchor_data
from keeptune.jobs.sources import as_begun, open_other
from keeptune.jobs.validation import configured
from keeptune.methods import check_stack
from keeptune.methods.logbook import Logbook
from keeptune.models.source import ModelSource
from keeptune.runs.checksums import contents_of, require_intact
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths, named_in
from keeptune.runs.records import Evidence, Manifest, Result
from keeptune.train.method import Method


def tune_settings(
    config: Config,
    arguments: Mapping[str, Any],
    anchor_data: str | os.PathLike[str] | None,
    scorer: str | os.PathLike[str] | None = None,
) -> TuneSettings:
    """Two flags stand for settings of a method."""
    settings = build(TuneSettings, config, arguments)
    tables = dict(settings.methods)
    if anchor_data is not None:
        tables = with_anchor_data(tables, settings.method, anchor_data)
    if scorer is not None:
        tables["train-attention"] = tables.get("train-attention", {}) | {"scorer": os.fspath(scorer)}
    return build(
        TuneSettings, config, {**arguments, "methods": tables} if anchor_data or scorer else arguments
    )


def chosen_methods(settings: TuneSettings, config: Config) -> list[Method]:
    kinds = check_stack(settings.method)
    return [configured(kind, settings.methods.get(name), config) for name, kind in kinds.items()]


def open_method_files(methods: list[Method], settings: TuneSettings) -> dict[str, Reader]:
    return {role: open_other(path, settings) for method in methods for role, path in method.files().items()}


def run_in(
    folder: RunFolder,
    command: str,
    inputs: Inputs,
    settings: TuneSettings,
    methods: list[Method],
    work: Callable[[Plan, Measurement], Evidence],
) -> Result:
    fingerprints = {role: one for method in methods for role, one in method.fingerprints().items()}
    digests = inputs.digests | folder.comparable(fingerprints)
    names = [*inputs.names(), *named_in(settings.model_dump())]
    paths, requested, stored = Paths(names), settings.identity(), {}
    # The contents' hashes tell one file from another. A run of release 0.1 holds whole paths.
    if not (folder.used and folder.manifest().requested == as_begun(requested, folder.manifest())):
        requested = paths.shortened(requested)
    if folder.used:
        requested = as_begun(requested, folder.manifest())
        folder.require_same_run(command, requested, digests)
        stored = folder.manifest().settings
        if "earlier_stages" in stored and bool(stored["earlier_stages"]) != bool(inputs.model.run):
            raise InputError(
                f"{folder.path} holds another run: one starts from a run folder, with its earlier stages, "
                "and the other from the model alone. Choose a new --out, or repeat the original command."
            )
        if folder.finished:
            return _found_finished(folder, inputs, settings)
        # The run goes on as it began, even if a later release has other defaults.
        for method in methods:
            given = settings.methods.get(method.name, {})
            method.settings = method.Settings.model_validate(stored["methods"][method.name] | given)
    plan = make_plan(inputs, settings, methods, stored)
    encoder, context = plan.language.encoder, inputs.model.context_length
    taught = sample_of(plan.examples)
    measurement = Measurement(plan.probes, encoder, settings, context, prompts=inputs.prompts, taught=taught)
    own = {method.name: method.settings.model_dump(mode="json") for method in methods}
    manifest = Manifest(
        command=command,
        requested=requested,
        settings=paths.shortened(plan.resolved() | {"methods": own}),
        inputs=digests,
        versions=versions(),
    )
    with folder.claimed(manifest):
        if not folder.finished:
            chosen = {name: getattr(plan, name) for name in RESOLVED if name != "lr" or plan.lr_settled}
            chosen["method"] = "+".join(settings.method)
            with plan.logbook.opened(settings.log, folder.path, chosen):
                evidence = work(plan, measurement)
                _log_probes(plan.logbook, evidence)
            finish(plan, inputs, evidence, folder, Paths([*names, evidence.result.tuned]))
        return folder.result()


def _found_finished(folder: RunFolder, inputs: Inputs, settings: TuneSettings) -> Result:
    result = folder.evidence().result
    require_intact(folder.model)
    if not contents_of(folder.model).files:  # with no checksums, it must at least have its files
        _ = ModelSource(folder.model, settings.trust_remote_code, base=inputs.model).digest
    if settings.keep_rows:
        bring_rows_into(folder)
    progress.note(f"{folder.path} holds this run, finished. Nothing is trained again.")
    return result


def _log_probes(logbook: Logbook, evidence: Evidence) -> None:
    changes = {f"{one.role}/{name}": one.change for name, one in evidence.result.probes.items()}
    logbook.write(changes, len(evidence.log))
