"""`keeptune tune`: one stage of training on the user's data, measured before and after."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Sources
from keeptune.inputs.system_prompt import default_system, shared_system
from keeptune.jobs.tune.inputs import (
    Inputs,
    Request,
    chosen_methods,
    earlier_sources,
    open_method_files,
    open_request,
    tune_settings,
)
from keeptune.jobs.tune.job_file import unpinned, with_job, write_job
from keeptune.jobs.tune.plan import RESOLVED, Plan, make_plan, require_methods_for_pairs
from keeptune.jobs.tune.ranking import rank_rows
from keeptune.jobs.tune.results import export_model, finished_result, measure_run, write_results
from keeptune.jobs.tune.training import train_model
from keeptune.methods.observers import Logbook
from keeptune.methods.row_losses import RowLosses
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths
from keeptune.runs.records import Result
from keeptune.setup.chat_template import with_chat_template
from keeptune.setup.run import guarded, open_run
from keeptune.setup.settings import Config, TuneSettings
from keeptune.setup.sources import ProbeSources, PromptSource, open_data, open_probe_files, open_prompts
from keeptune.train.method import Method


def tune(
    model: ModelLike | None = None,
    data: Sources | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    method: str | Sequence[str] | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    scorer: str | os.PathLike[str] | None = None,
    earlier_data: Sources | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float | None = None,
    lora_target_modules: str | Sequence[str] | None = None,
    adapter: bool | None = None,
    four_bit: bool | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lr: float | None = None,
    lr_scheduler: str | None = None,
    early_stopping: bool | None = None,
    beta: float | None = None,
    sft_weight: float | None = None,
    chosen_only: bool | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    fsdp: bool | None = None,
    log: str | Sequence[str] | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    probe_tokens: int | None = None,
    prompts: PromptSource = None,
    budget: str | float | None = None,
    strict: bool | None = None,
    text: bool | None = None,
    keep_rows: bool | None = None,
    system: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> Result:
    """Fine-tune `model` on `data`, and write the model, the scores and a report to the folder `out`.

    The arguments are the command's flags, and None leaves the choice to `config` or to keeptune.
    `config` may hold the whole job, as the `job.toml` of every run does.
    `data` may be a list of sources, or give them weights: {"new.jsonl": 3, "old.jsonl": 1}.
    A loaded model is left unchanged. Called again with the same arguments, it resumes from the last
    checkpoint, or returns the finished result. Raises InputError or RunError.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        given = with_job(arguments)
        folder = RunFolder(given["out"])
        folder.require_ours_or_empty()
        inputs, settings, methods = open_job(given, folder)
        request = open_request("tune", folder, inputs, settings, methods)
        if folder.finished:
            return finished_result(request)

        settings = with_shared_system(settings, inputs, request.stored)
        plan = make_plan(inputs, settings, request.methods, request.stored)
        require_methods_for_pairs(plan)
        with started(request, plan) as logbook:
            if not folder.finished:  # another command may have finished it meanwhile
                write_job(folder, given, request.settings, plan.resolved())
                losses = RowLosses()
                trained = train_model(plan, folder, logbook, losses)
                exported = export_model(plan, trained, folder, plan.base.tokenizer)
                measured = measure_run(plan, trained, exported, folder)
                rows = rank_rows(
                    plan.examples, losses.table(), folder.rows, Paths(request.names), settings.text
                )
                result = measured.result.model_copy(update={"rows": rows})
                write_results(request, plan, measured.model_copy(update={"result": result}), logbook)
            return folder.result()


def open_job(given: Mapping[str, Any], folder: RunFolder | None) -> tuple[Inputs, TuneSettings, list[Method]]:
    """`given` has all of `tune`'s arguments."""

    def settings_with(**changes: object) -> TuneSettings:
        settings = tune_settings(given["config"], {**given, **changes})
        return unpinned(settings, folder) if folder else settings

    settings = settings_with()
    methods = chosen_methods(settings, given["config"])
    inputs = Inputs(
        data=open_data(given["data"], settings, settings.group_by),
        probes=open_probe_files(given["eval_learn"], given["eval_keep"], settings),
        method_files=open_method_files(methods, settings),
        prompts=open_prompts(given["prompts"], settings),
        model=with_chat_template(
            ModelSource(
                given["model"], settings.trust_remote_code, given["tokenizer"], four_bit=settings.four_bit
            ),
            settings.chat_template,
        ),
        earlier=earlier_sources(given["earlier_data"]),
    )
    began_without = folder and folder.used and not folder.manifest().settings.get("four_bit")
    if inputs.model.needs_qlora and not (settings.four_bit or began_without) and settings.lora != 0:
        progress.note(f"{inputs.model.name} is stored in 4 bits, so --4bit applies: an adapter is saved.")
        settings = settings_with(four_bit=True)
    if settings.adapter and (inputs.model.loaded or inputs.model.adapter):
        raise InputError(
            "--adapter needs a base that PEFT can load by name, not a loaded model or another adapter. "
            "Leave it out to get a merged model."
        )
    return inputs, settings, methods


def with_shared_system(settings: TuneSettings, inputs: Inputs, stored: Mapping[str, Any]) -> TuneSettings:
    """A system prompt that every row has, or else that the model ships, is the job's, as if --system gave it.

    A run resumes as it began.
    """
    if settings.system is None and stored.get("system", True) and not inputs.model.labels:
        system = shared_system(inputs.data) or default_system(inputs.model.tokenizer)
        return settings.model_copy(update={"system": system})
    return settings


@contextmanager
def started(request: Request, plan: Plan) -> Iterator[Logbook]:
    """Hold the run's folder, and open its trackers."""
    folder, settings = request.folder, plan.settings
    chosen = {name: getattr(plan, name) for name in RESOLVED if name != "lr" or plan.lr_settled}
    with (
        open_run(
            folder, request.command, request.identity, plan.resolved(), request.digests, Paths(request.names)
        ),
        Logbook().opened(
            settings.log, folder.path, chosen | {"method": "+".join(settings.method)}
        ) as logbook,
    ):
        yield logbook
