"""Running an arm, which is a call of `tune`, and writing the command that makes the same call."""

import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from safetensors import SafetensorError

from keeptune import processes, progress
from keeptune.errors import KeeptuneError, RunError, first_line
from keeptune.inputs.reader import Sources, weighted_entries
from keeptune.jobs.sweep.plan import SWEEP_ONLY, SweepSettings, Tables, tables_of
from keeptune.jobs.sweep.records import BASELINE, Arm, Pilot, Shared, SweepFolder, SweepResult
from keeptune.jobs.tune.inputs import earlier_sources
from keeptune.jobs.tune.run import tune
from keeptune.models.source import ModelLike
from keeptune.runs.atomic import PARTIAL_SUFFIX, remove, remove_folder, write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.paths import Paths, named_in
from keeptune.setup.settings import to_toml
from keeptune.setup.sources import ProbeSources, probe_entries

_PILOT_STEPS = 3
_PILOT_LR = 1e-8  # a centre learning rate that breaks the model must fail an arm, and not the sweep
_FLAGS = "lr", "steps", "batch_size", "max_length", "lora", "probe_tokens"


@dataclass(frozen=True)
class Runner:
    model: ModelLike
    data: Sources
    eval_learn: ProbeSources
    eval_keep: ProbeSources
    tokenizer: Any
    settings: SweepSettings
    tables: Tables
    folder: SweepFolder
    earlier_data: Sources | None = None

    def pilot(self, shared: Shared) -> Pilot:
        # With this suffix, what a killed pilot leaves does not bar the folder to another command.
        scratch = RunFolder(self.folder.path / f"pilot{PARTIAL_SUFFIX}")
        remove_folder(scratch.path)
        arm = Arm(name="pilot", method=BASELINE, lr=_PILOT_LR)
        brief = {"steps": _PILOT_STEPS, "log": [], "early_stopping": False}
        started = monotonic()
        try:
            self._tune(scratch, self._settings(arm, shared) | brief)
            seconds = processes.gathered(monotonic() - started)[0]
            steps = processes.gathered([step.seconds for step in scratch.run_data().log])[0]
        finally:
            processes.if_first(remove_folder, scratch.path)
        # Its first step warms up, and it measures two models where an arm measures one.
        return Pilot(
            seconds=seconds,
            step_seconds=sum(steps[1:]) / len(steps[1:]),
            fixed_seconds=max(0.0, seconds - sum(steps)) / 2,
        )

    def run(self, arm: Arm, sweep: SweepResult) -> SweepResult:
        """Store the sweep with the arm's outcome. If it is interrupted, its time so far is stored."""
        run = self.folder.arm(arm.name)
        outcome: dict[str, Any] = {"status": "not run", "error": None, "retry": False}
        started = monotonic()
        try:
            self._tune(run, self._settings(arm, sweep.shared))
            outcome["status"] = "done"
        except Exception as error:
            if isinstance(error.__cause__, OSError | SafetensorError):
                raise  # the next arm would meet the same disk
            ours = isinstance(error, KeeptuneError)
            message = str(error) if ours else f"{type(error).__name__}: {first_line(error)}."
            progress.warn(f"{arm.label} failed. {message}")
            # A refusal or a loss that is not finite would come again. A lack of memory may not.
            retry = not ours or (isinstance(error, RunError) and error.__cause__ is not None)
            outcome = {"status": "failed", "error": message, "retry": retry}
            if retry and processes.count() > 1:
                raise  # it may have hit this process alone, and the others cannot be told
            if not retry:
                remove(run.checkpoint)
        finally:
            outcome["seconds"] = arm.seconds + monotonic() - started
            sweep = sweep.with_arm(arm.model_copy(update=outcome))
            processes.if_first(self.folder.store, sweep, self.paths)
        return processes.gathered(sweep)[0]  # all use the first process's clock

    def command(self, arm: Arm, shared: Shared) -> str:
        """The config file that it names is written beside the arm."""
        settings = self._settings(arm, shared)
        words = ["keeptune", "tune", _word(self.model, "MODEL")]
        data = [(_word(source, "DATA"), weight) for source, weight in weighted_entries(self.data)]
        words += [file for file, _ in data] + [f"--weight={file}={one}" for file, one in data if one != 1]
        for source in earlier_sources(self.earlier_data):
            words += ["--earlier-data", _word(source, "FILE")]
        words += ["--out", _word(self.folder.path / "tuned" / arm.name, "DIR")]
        for name in (stack := settings.pop("method")):
            words += ["--method", name]
        words += _anchor_data_flag(stack, settings)
        for key in _FLAGS:
            words += [f"--{key.replace('_', '-')}", str(settings.pop(key))]
        for flag, given in ("--eval-learn", self.eval_learn), ("--eval-keep", self.eval_keep):
            for name, source in probe_entries(given):
                words += [flag, (f"{name}=" if name else "") + _word(source, "FILE")]
        if self.settings.precision is None:
            del settings["precision"]  # it follows the device, which may be another
        if settings:
            config = self.folder.arm(f"{arm.name}.toml").path
            write_text(config, to_toml(settings))
            words += ["--config", _word(config, "FILE")]
        return shlex.join(words)

    @cached_property
    def paths(self) -> Paths:
        named = named_in(self.settings.model_dump() | {"methods": self.tables})
        return Paths([*self._inputs, *named, self.folder.path])

    @property
    def from_memory(self) -> bool:
        """Whether an input is a Python object, for which a command can only leave a place."""
        paths = all(isinstance(one, str | os.PathLike) for one in self._inputs)
        return not paths or self.tokenizer is not None

    @property
    def _inputs(self) -> list[object]:
        probes = [source for _, source in probe_entries(self.eval_learn) + probe_entries(self.eval_keep)]
        data = [source for source, _ in weighted_entries(self.data)]
        return [self.model, *data, *probes, *earlier_sources(self.earlier_data)]

    def _settings(self, arm: Arm, shared: Shared) -> dict[str, Any]:
        given = self.settings.model_dump(mode="json", exclude_defaults=True, exclude={*SWEEP_ONLY, "epochs"})
        own: dict[str, Any] = {"method": arm.method.split("+"), "lr": arm.lr}
        if tables := tables_of(arm, self.tables):
            own["methods"] = tables
        return given | shared.model_dump(exclude_none=True) | own

    def _tune(self, run: RunFolder, settings: dict[str, Any]) -> None:
        tune(
            self.model,
            self.data,
            run.path,
            earlier_data=self.earlier_data,
            eval_learn=self.eval_learn,
            eval_keep=self.eval_keep,
            tokenizer=self.tokenizer,
            config=settings,
        )


def _anchor_data_flag(stack: list[str], settings: dict[str, Any]) -> list[str]:
    """Takes the path out of `settings`, since their file lies in the sweep's folder."""
    tables = settings.get("methods", {})
    names = [name for name in ("anchor", "durable") if name in stack]
    if len(names) != 1 or not (path := tables.get(names[0], {}).get("data")):
        return []
    own = {key: value for key, value in tables[names[0]].items() if key != "data"}
    settings["methods"] = tables | {names[0]: own}
    return ["--anchor-data", _word(path, "FILE")]


def _word(source: object, placeholder: str) -> str:
    if not isinstance(source, str | os.PathLike):
        return placeholder
    path = os.fspath(source)
    return f"./{path}" if path.startswith("-") else path
