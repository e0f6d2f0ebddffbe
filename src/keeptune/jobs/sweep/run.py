"""`keeptune sweep`: methods compared on the user's data, each at several rates and strengths."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from keeptune import processes
from keeptune.errors import InputError
from keeptune.inputs.combined import Sources
from keeptune.jobs.sweep.records import COMMAND, SweepFolder, SweepResult
from keeptune.jobs.sweep.runner import Runner
from keeptune.jobs.sweep.schedule import begin, carry_on
from keeptune.jobs.sweep.settings import OF_THE_SWEEP, SweepSettings, make_method, members, read_request
from keeptune.jobs.tune.inputs import Inputs, earlier_sources, open_method_files
from keeptune.models.source import ModelLike, ModelSource
from keeptune.runs.records import Manifest
from keeptune.setup.run import guarded, versions
from keeptune.setup.settings import Config, with_anchor_data
from keeptune.setup.sources import ProbeSources, open_data, open_probe_files
from keeptune.train.method import Method


def sweep(
    model: ModelLike,
    data: Sources,
    out: str | os.PathLike[str],
    *,
    method: str | Sequence[str] | None = None,
    time: str | float | None = None,
    budget: str | float | None = None,
    strict: bool | None = None,
    anchor_data: str | os.PathLike[str] | None = None,
    earlier_data: Sources | None = None,
    lora: int | None = None,
    adapter: bool | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    log: str | Sequence[str] | None = None,
    eval_learn: ProbeSources = None,
    eval_keep: ProbeSources = None,
    probe_tokens: int | None = None,
    text: bool | None = None,
    system: str | None = None,
    columns: Mapping[str, str] | None = None,
    group_by: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> SweepResult:
    """Run `tune` with each method at several rates and strengths, for `time`, and recommend one run.

    `time` is text such as "30m", or seconds, and counts every call on the folder `out`. `lr` is the centre
    rate, and "a+b" is a stack. Called again with more time or more methods, it adds arms and repeats none.
    An arm that fails is listed in the result. Raises InputError or RunError.
    """
    arguments = {key: value for key, value in locals().items() if key in SweepSettings.model_fields}
    with guarded(), processes.together():
        stacks, settings = read_request(config, arguments)
        if anchor_data is not None:
            given = with_anchor_data(settings.methods, members(stacks), anchor_data)
            stacks, settings = read_request(config, arguments | {"methods": given})
        folder = SweepFolder(out)
        folder.require_ours_or_empty()
        earlier = folder.manifest().settings if folder.holds_sweep and folder.used else {}
        # Methods are only ever added: one that this call does not name stays as it was.
        tables = folder.whole_tables(earlier.get("methods", {})) | {
            name: settings.methods.get(name, {}) for name in members(stacks)
        }
        stacks = list(dict.fromkeys([*earlier.get("method", []), *stacks]))
        methods = [make_method(name, table, config) for name, table in tables.items()]
        inputs = Inputs(
            data=open_data(data, settings, settings.group_by),
            probes=open_probe_files(eval_learn, eval_keep, settings),
            method_files=open_method_files(methods, settings),
            model=ModelSource(model, settings.trust_remote_code, tokenizer),
            earlier=earlier_sources(earlier_data),
        )
        runner = Runner(model, data, eval_learn, eval_keep, tokenizer, settings, tables, folder, earlier_data)
        known = [one for one in methods if not earlier or one.name in earlier["methods"]]
        fingerprints = _fingerprints(methods)
        manifest = _manifest(runner, inputs, known, stacks, folder.comparable(fingerprints))
        with folder.claimed(runner.paths.manifest_for(folder, manifest)):
            result = folder.sweep() if folder.finished else begin(runner, inputs, methods, stacks)
            folder.describe(
                _manifest(runner, inputs, methods, stacks, fingerprints), result.shared, runner.paths
            )
            return carry_on(runner, result, stacks)


def _fingerprints(methods: list[Method]) -> dict[str, str]:
    found: dict[str, str] = {}
    for method in methods:
        with suppress(InputError):  # it fails that method's arms, and not the sweep
            found |= method.fingerprints()
    return found


def _manifest(
    runner: Runner, inputs: Inputs, methods: list[Method], stacks: list[str], fingerprints: dict[str, str]
) -> Manifest:
    """The sweep as far as it concerns `methods`, so that one added since is no difference."""
    settings = runner.settings
    requested = {key: value for key, value in settings.identity().items() if key not in OF_THE_SWEEP}
    requested |= {
        f"methods.{one.name}": runner.tables[one.name] for one in methods if runner.tables[one.name]
    }
    others = inputs.method_files.keys() - {role for one in methods for role in one.files()}
    return Manifest(
        command=COMMAND,
        requested=requested,
        settings=settings.model_dump(mode="json") | {"method": stacks, "methods": runner.tables},
        inputs={role: digest for role, digest in inputs.digests.items() if role not in others} | fingerprints,
        versions=versions(),
    )
