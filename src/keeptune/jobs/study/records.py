"""What a study stores. Its report and its findings are built from `StudyResult` alone."""

import os
from pathlib import Path
from typing import Any, Literal

from keeptune.jobs.inspect.records import Inspection
from keeptune.runs.atomic import remove, write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import FORMAT, Manifest, Record

COMMAND = "study"


class Standing(Record):
    """One model's scores on one probe."""

    loss: float  # on the test rows, in nats per token
    validation_loss: float | None = None  # on other held-out rows: stop and choose by this one
    accuracy: float | None = None  # where the test rows have answers
    tokens: int


class TracePoint(Record):
    """A loss during a stage, on a small fixed sample of the test rows."""

    tokens: int  # since the stage began
    probe: str
    loss: float


class Work(Record):
    """How much a stage trained, and its losses on the way."""

    steps: int = 0
    tokens: dict[str, int] = {}  # by data set, up to the weights that were kept
    epochs: float = 0.0  # likewise
    stopped_early: bool = False
    seconds: float = 0.0
    trace: list[TracePoint] = []


class StageRecord(Work):
    """stages/KEY/stage.json, written once its model is saved."""

    format: int = FORMAT
    settings: dict[str, Any]  # all that decides its weights, the key of the stage before included
    traced: dict[str, str] = {}  # a hash of each probe's sample: another plan may give its name to other rows


class Measured(Record):
    """stages/KEY/measured.json. Both are keyed by a hash of the probe's rows."""

    format: int = FORMAT
    standings: dict[str, Standing] = {}
    inspections: dict[str, Inspection] = {}


class StageResult(Work):
    number: int  # from 1
    name: str
    key: str  # the folder under stages/. A stage with no tokens has that of the stage before.
    methods: list[str]
    lora: int
    lr: float
    probes: dict[str, Standing]
    inspection: Inspection | None = None  # against the model before this stage, on the retained probe


class ArmRun(Record):
    """One arm under one seed."""

    values: dict[str, Any]  # of the plan's variables; arms differ in these
    seed: int
    method: str  # a label for how the last stage but one trains
    retained: str  # the probe of what that stage teaches
    later: str  # the probe of what the last stage teaches
    stages: list[StageResult]

    @property
    def taught(self) -> StageResult:
        return self.stages[max(0, len(self.stages) - 2)]


class StudyResult(Record):
    """What `study` returns, `--json` prints and `result.json` holds."""

    format: int = FORMAT
    command: Literal["study"] = "study"
    title: str
    model: str
    parameters: int
    data: dict[str, str]  # the source of each data set
    runs: list[ArmRun]  # the finished ones, in the plan's order
    unfinished: int = 0
    warnings: list[str] = []


class ArmOutline(Record):
    values: dict[str, Any]
    tokens: list[int]  # by stage; at most, where a stage may stop early


class StudyOutline(Record):
    """What `--dry-run` gives."""

    title: str
    parameters: int
    seeds: list[int]
    arms: list[ArmOutline]
    stages: int  # the distinct ones, over all arms and seeds
    stages_left: int
    tokens_left: int
    seconds_left: float  # estimated
    warnings: list[str] = []


class StageFolder:
    def __init__(self, stages: Path, key: str) -> None:
        self.path = stages / key
        self.model = self.path / "model"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.record = self.path / "stage.json"
        self.measured = self.path / "measured.json"


class StudyFolder(RunFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.table = self.path / "results.csv"
        self.stages = self.path / "stages"
        self.tokenizers = self.path / "tokenizers"

    def stored_keys(self) -> set[str]:
        return {record.parent.name for record in self.stages.glob("*/stage.json")}

    def store(self, result: StudyResult, table: str) -> None:
        remove(self.report)  # it may be another plan's
        write_text(self.table, table)
        write_text(self._result, result.model_dump_json())

    def describe(self, manifest: Manifest) -> None:
        """Unlike a run's, a study's manifest follows the plan that was run last."""
        write_text(self._manifest, manifest.model_dump_json(indent=2))

    def study(self) -> StudyResult:
        return self._last_record(StudyResult, "study", "has no arms yet")
