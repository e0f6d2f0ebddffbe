"""`keeptune tune`: one stage of training on the user's data, measured before and after."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Source
from keeptune.jobs.guard import guarded, versions
from keeptune.jobs.plan import Inputs, make_plan
from keeptune.jobs.settings import Config, TuneSettings, build, validate
from keeptune.jobs.sources import ProbeSources, open_data, open_other, open_probe_files
from keeptune.jobs.tuning import carry_out
from keeptune.methods import check_stack
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.card import model_card
from keeptune.reporting.page import render_page
from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Manifest, Result
from keeptune.train.method import Method


def tune(
    model: ModelLike,
    data: Source,
    out: str | os.PathLike[str],
    *,
    method: str | Sequence[str] | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    lora: int | None = None,
    adapter: bool | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    probe_tokens: int | None = None,
    budget: str | float | None = None,
    strict: bool | None = None,
    text: bool | None = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> Result:
    """Fine-tune `model` on `data`, and write the model, the scores and a report to the folder `out`.

    The arguments are the command's flags, and None leaves the choice to `config` or to keeptune.
    A loaded model is left unchanged. Called again with the same arguments, it goes on from the last
    checkpoint, or returns the finished result. Raises InputError or RunError.
    """
    arguments = {key: value for key, value in locals().items() if key in TuneSettings.model_fields}
    with guarded():
        settings = build(TuneSettings, config, arguments)
        if anchor_data is not None:
            anchor = settings.methods.get("anchor", {}) | {"data": os.fspath(anchor_data)}
            settings = build(
                TuneSettings, config, arguments | {"methods": settings.methods | {"anchor": anchor}}
            )
        methods = [
            kind(validate(kind.Settings, settings.methods.get(name, {}), config, f"methods.{name}."))
            for name, kind in check_stack(settings.method).items()
        ]
        folder = RunFolder(out)
        folder.require_ours_or_empty()
        inputs = Inputs(
            data=open_data(data, settings, settings.group_by),
            probes=open_probe_files(eval_learn, eval_keep, settings),
            method_files={
                role: open_other(path, settings) for one in methods for role, path in one.files().items()
            },
            model=ModelSource(model, settings.trust_remote_code, tokenizer),
        )
        if settings.adapter and (inputs.model.loaded or inputs.model.adapter):
            raise InputError(
                "--adapter needs a base that PEFT can load by name, not a loaded model or another adapter. "
                "Leave it out to get a merged model."
            )
        return _run(folder, inputs, settings, methods)


def _run(folder: RunFolder, inputs: Inputs, settings: TuneSettings, methods: list[Method]) -> Result:
    stored = {}
    if folder.used:
        folder.require_same_run("tune", settings.identity(), inputs.digests)
        if folder.finished:
            progress.note(f"{folder.path} holds this run, finished. Nothing is trained again.")
            return folder.result()
        # The run goes on as it began, even if a later release has other defaults.
        stored = folder.manifest().settings
        for method in methods:
            method.settings = method.Settings.model_validate(stored["methods"][method.name])
    plan = make_plan(inputs, settings, methods, stored)
    resolved = plan.resolved() | {
        "methods": {one.name: one.settings.model_dump(mode="json") for one in methods}
    }
    manifest = Manifest(
        command="tune",
        requested=settings.identity(),
        settings=resolved,
        inputs=inputs.digests,
        versions=versions(),
    )
    with folder.claimed(manifest):
        if not folder.finished:
            evidence = carry_out(plan, inputs.model, methods, folder)
            write_text(folder.model / "README.md", model_card(evidence.result))
            folder.finish(evidence, render_page(evidence, text=settings.text))
        return folder.result()
