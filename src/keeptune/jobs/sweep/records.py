"""A sweep's records, and its folder: a run folder with an ordinary run for each arm inside it."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from keeptune.runs.atomic import write_text
from keeptune.runs.cache import keep, kept
from keeptune.runs.folder import RunFolder, as_stored
from keeptune.runs.paths import Paths
from keeptune.runs.records import FORMAT, Estimate, Manifest, Metric, Record

COMMAND = "sweep"
BASELINE = "plain"
ARMS = "arms"


class Change(Estimate):
    """A change, signed so that more learning, or more forgetting, is higher.

    It is of the task score where it has a metric, and otherwise of loss, in nats per token.
    """

    probe: str
    interval: tuple[float, float]  # 95%, paired over rows
    thin: bool = False
    metric: Metric | None = None

    def overlaps(self, other: "Change") -> bool:
        return self.interval[0] <= other.interval[1] and other.interval[0] <= self.interval[1]


class Arm(Record):
    """One run of `tune`: a method or a stack, at one learning rate and one strength."""

    name: str  # of its folder
    method: str  # a stack is joined by "+"
    lr: float
    varied: dict[str, dict[str, Any]] = {}  # the settings that the sweep chose, by method
    status: Literal["done", "failed", "not run"] = "not run"
    error: str | None = None
    retry: bool = False  # the failure may be the machine's, so the next call tries it again
    seconds: float = 0.0  # wall time: loading, sampling, training, saving and measuring
    learning: Change | None = None  # on the learn probe that gained least
    forgetting: Change | None = None  # on whichever lost most of the keep files and the built-in set
    task: Change | None = None  # the rise of the task score
    score: float | None = None  # and that score after training
    spillover: float | None = None  # after training
    frontier: bool = False  # no other arm is as good on both and better on one
    budget: Literal["within", "inconclusive", "over"] | None = None
    fell: list[str] = []  # the significant losses that the axes do not show, spill-over among them
    worst_fall: float = 0.0  # the largest of those, as a difference of two shares

    @property
    def setting(self) -> str:
        chosen = [
            f"{f'{name}.' if len(self.varied) > 1 else ''}{key}={value}"
            for name, values in self.varied.items()
            for key, value in values.items()
        ]
        return ", ".join([f"lr={self.lr:g}", *chosen])

    @property
    def label(self) -> str:
        return f"{self.method} ({self.setting})"


def gains(arms: Sequence[Arm]) -> dict[str, Change]:
    """What each measured arm is ranked by: the task score if all have one, not all 0, or else the loss."""
    tasks = all(arm.task for arm in arms if arm.learning) and any(arm.score for arm in arms)
    return {arm.name: gain for arm in arms if (gain := arm.task if tasks else arm.learning)}


class Recommendation(Record):
    arm: str
    reason: str
    ties: list[str] = []  # the arms that the intervals cannot tell from it
    caveats: list[str] = []
    within_budget: bool | None = None
    command: str  # quoted for a POSIX shell, and run from where the sweep was
    model: str | None = None  # the arm's model, if it is still there


class Shared(Record):
    """The choices made once, so that arms differ in their method, learning rate and strength alone."""

    lr: float  # the centre learning rate
    steps: int
    batch_size: int
    max_length: int
    window: int | None = None
    probe_tokens: int
    lora: int
    precision: str


class Pilot(Record):
    """A few plain steps before any arm. They time the machine, and put the base's scores in the cache."""

    seconds: float
    step_seconds: float
    fixed_seconds: float  # what an arm costs besides its steps


class SweepResult(Record):
    """What `sweep` returns, `--json` prints and `result.json` holds, with shorter paths, after every arm."""

    format: int = FORMAT
    command: Literal["sweep"] = "sweep"
    base: str
    data: str
    shared: Shared
    pilot: Pilot
    allowance: float  # seconds, over every call on this folder
    budget: float | None = None
    arms: list[Arm]  # in the order that they are tried
    recommendation: Recommendation | None = None  # None if no arm learned anything
    notes: list[str] = []
    warnings: list[str] = []  # about the data, so they can quote it

    @property
    def seconds(self) -> float:
        return self.pilot.seconds + sum(arm.seconds for arm in self.arms)

    @property
    def recommended(self) -> Arm | None:
        name = self.recommendation and self.recommendation.arm
        return next((arm for arm in self.arms if arm.name == name), None)

    def with_status(self, status: str) -> list[Arm]:
        return [arm for arm in self.arms if arm.status == status]

    def with_arm(self, changed: Arm) -> "SweepResult":
        return self.model_copy(
            update={"arms": [changed if arm.name == changed.name else arm for arm in self.arms]}
        )


class SweepFolder(RunFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.table = self.path / "results.csv"

    @property
    def holds_sweep(self) -> bool:
        return self.started and self.manifest().command == COMMAND

    def arm(self, name: str) -> RunFolder:
        return RunFolder(self.path / ARMS / name)

    def stored(self) -> SweepResult:
        """As anyone who is given the folder sees it."""
        return self._last_record(SweepResult, "sweep", "has no arms yet")

    def sweep(self) -> SweepResult:
        """With the model's whole path, and the whole command if the user's cache has it."""
        sweep = self.stored()
        if not (advice := sweep.recommendation):
            return sweep
        whole = {
            "command": kept(self._key(advice.command)) or advice.command,
            "model": advice.model and str(self.path.absolute() / advice.model),
        }
        return sweep.model_copy(update={"recommendation": advice.model_copy(update=whole)})

    def describe(self, manifest: Manifest, tables: Mapping[str, Any]) -> None:
        """Unlike a run's, a sweep's manifest grows with each method. The cache keeps the whole `tables`."""
        if tables != manifest.settings["methods"]:
            keep(self._key(manifest.settings["methods"]), json.dumps(tables))
        stored = {"requested": as_stored(manifest.requested), "settings": as_stored(manifest.settings)}
        write_text(self._manifest, manifest.model_copy(update=stored).model_dump_json(indent=2))

    def whole_tables(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The methods' settings with their paths, which a call that names other methods does not give."""
        return json.loads(text) if stored and (text := kept(self._key(stored))) else stored

    def store(self, result: SweepResult, paths: Paths) -> SweepResult:
        """Returns what was stored."""
        stored = paths.out_of(result)
        if advice := result.recommendation:
            command = shlex.join(paths.shortened(shlex.split(advice.command)))
            keep(self._key(command), advice.command)
            model = advice.model and Path(ARMS, advice.arm, "model").as_posix()
            advice = advice.model_copy(update={"command": command, "model": model})
            stored = stored.model_copy(update={"recommendation": advice})
        write_text(self._result, stored.model_dump_json(indent=2))
        return stored

    def _key(self, shortened: object) -> str:
        return json.dumps([str(self.path.resolve()), shortened], sort_keys=True)
