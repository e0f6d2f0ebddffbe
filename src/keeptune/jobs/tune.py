"""`keeptune tune`: one stage of training on the user's data, measured before and after."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from keeptune import processes
from keeptune.errors import InputError
from keeptune.inputs.combined import Sources
from keeptune.jobs.concluding import conclude
from keeptune.jobs.earlier_data import earlier_sources
from keeptune.jobs.guard import guarded
from keeptune.jobs.measurement import Measurement
from keeptune.jobs.opened import Inputs
from keeptune.jobs.plan import Plan
from keeptune.jobs.prompts import PromptSource
from keeptune.jobs.running import chosen_methods, open_method_files, run_in, tune_settings
from keeptune.jobs.settings import Config, TuneSettings
from keeptune.jobs.sources import ProbeSources, open_data, open_probe_files, open_prompts
from keeptune.jobs.tuning import tune_base
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Evidence, Result


def tune(
    model: ModelLike,
    data: Sources,
    out: str | os.PathLike[str],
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
) -> Result:
    """Fine-tune `model` on `data`, and write the model, the scores and a report to the folder `out`.

    The arguments are the command's flags, and None leaves the choice to `config` or to keeptune.
    `data` may be a list of sources, or give them weights: {"new.jsonl": 3, "old.jsonl": 1}.
    A loaded model is left unchanged. Called again with the same arguments, it goes on from the last
    checkpoint, or returns the finished result. Raises InputError or RunError.
    """
    arguments = {key: value for key, value in locals().items() if key in TuneSettings.model_fields}
    with guarded(), processes.together():
        settings = tune_settings(config, arguments, anchor_data, scorer)
        methods = chosen_methods(settings, config)
        folder = RunFolder(out)
        folder.require_ours_or_empty()
        inputs = Inputs(
            data=open_data(data, settings, settings.group_by),
            probes=open_probe_files(eval_learn, eval_keep, settings),
            method_files=open_method_files(methods, settings),
            prompts=open_prompts(prompts, settings),
            model=ModelSource(model, settings.trust_remote_code, tokenizer, four_bit=settings.four_bit),
            earlier=earlier_sources(earlier_data),
        )
        if settings.adapter and (inputs.model.loaded or inputs.model.adapter):
            raise InputError(
                "--adapter needs a base that PEFT can load by name, not a loaded model or another adapter. "
                "Leave it out to get a merged model."
            )

        def work(plan: Plan, measurement: Measurement) -> Evidence:
            trained = tune_base(plan, inputs.model, methods, measurement, folder)
            return conclude(plan, inputs.model, trained, measurement, folder, inputs.model.tokenizer)

        return run_in(folder, "tune", inputs, settings, methods, work)
