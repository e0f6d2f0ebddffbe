"""`keeptune tune`: one stage of training on the user's data, measured before and after."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.reader import Sources
from keeptune.inputs.system_prompt import shared_system
from keeptune.jobs.tune.dry_run import TuneOutline, outline
from keeptune.jobs.tune.inputs import (
    Inputs,
    Request,
    chosen_methods,
    earlier_sources,
    open_method_files,
    open_request,
    tune_settings,
)
from keeptune.jobs.tune.plan import RESOLVED, Plan, make_plan
from keeptune.jobs.tune.results import export_model, finished_result, measure_run, write_results
from keeptune.jobs.tune.training import train_model
from keeptune.methods.observers import Logbook
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths
from keeptune.runs.records import Result
from keeptune.setup.run import guarded, open_run
from keeptune.setup.settings import Config
from keeptune.setup.sources import ProbeSources, PromptSource, open_data, open_probe_files, open_prompts


def tune(
    model: ModelLike,
    data: Sources,
    out: str | os.PathLike[str] | None = None,
    *,
    method: str | Sequence[str] | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    scorer: str | os.PathLike[str] | None = None,
    earlier_data: Sources | None = None,
    lora: int | None = None,
    adapter: bool | None = None,
    four_bit: bool | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    fsdp: bool | None = None,
    dry_run: bool = False,
    gpu_memory: str | None = None,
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
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> Result | TuneOutline:
    """Fine-tune `model` on `data`, and write the model, the scores and a report to the folder `out`.

    The arguments are the command's flags, and None leaves the choice to `config` or to keeptune.
    `data` may be a list of sources, or give them weights: {"new.jsonl": 3, "old.jsonl": 1}.
    A loaded model is left unchanged. Called again with the same arguments, it resumes from the last
    checkpoint, or returns the finished result. With `dry_run` it reads no weights, writes no folder, and
    returns the plan. Raises InputError or RunError.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = tune_settings(config, arguments)
        methods = chosen_methods(settings, config)
        if gpu_memory is not None and not dry_run:
            raise InputError("--gpu-memory names a GPU to plan for. Add --dry-run, or leave it out.")
        if out is None and not dry_run:
            raise InputError("A run needs a folder. Add --out DIR, or --dry-run to see what it would do.")
        folder = RunFolder(out or "")
        if not dry_run:
            folder.require_ours_or_empty()
        inputs = Inputs(
            data=open_data(data, settings, settings.group_by),
            probes=open_probe_files(eval_learn, eval_keep, settings),
            method_files=open_method_files(methods, settings),
            prompts=open_prompts(prompts, settings),
            model=ModelSource(model, settings.trust_remote_code, tokenizer, four_bit=settings.four_bit),
            earlier=earlier_sources(earlier_data),
        )
        if inputs.model.needs_qlora and not settings.four_bit and settings.lora != 0:
            progress.note(f"{inputs.model.name} is stored in 4 bits, so --4bit applies: an adapter is saved.")
            settings = tune_settings(config, arguments | {"four_bit": True})
        if settings.adapter and (inputs.model.loaded or inputs.model.adapter):
            raise InputError(
                "--adapter needs a base that PEFT can load by name, not a loaded model or another adapter. "
                "Leave it out to get a merged model."
            )
        if dry_run:
            return outline(inputs, settings, methods, gpu_memory)
        request = open_request("tune", folder, inputs, settings, methods)
        if folder.finished:
            return finished_result(request)

        # A system prompt that every row has is the job's, as if --system gave it. A run resumes as it began.
        if settings.system is None and request.stored.get("system", True):
            settings = settings.model_copy(update={"system": shared_system(inputs.data)})
        plan = make_plan(inputs, settings, request.methods, request.stored)
        with started(request, plan) as logbook:
            if not folder.finished:  # another command may have finished it meanwhile
                trained = train_model(plan, folder, logbook)
                exported = export_model(plan, trained, folder, plan.base.tokenizer)
                measured = measure_run(plan, trained, exported, folder)
                write_results(request, plan, measured, logbook)
            return folder.result()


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
