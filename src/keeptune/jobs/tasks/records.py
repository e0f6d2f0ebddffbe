"""What the `tasks` commands store and return. Scores are shares, between 0 and 1."""

import os
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from keeptune.errors import InputError, first_line
from keeptune.runs.folder import ResultFolder, damaged, parse_record
from keeptune.runs.records import FORMAT, Estimate, Record

Mode = Literal["adapter", "full", "frozen"]
Routing = Literal["transfer", "dynamic", "none"]
Matrix = list[list[float | None]]  # [stage][task], both in the run's order; None where not measured


class Design(Record):
    """With the encoder and the tasks' labels, all that is needed to rebuild the network."""

    encoder: Mode
    width: int  # of a plug-in's hidden layer
    routing: Routing = "none"
    gate: bool = True
    masks: bool = False
    strict: bool = False  # every part that is not masked is a task's own
    norms: bool = False  # the encoder's layer norms are trained
    separate: bool = False  # each task keeps its own copy of what is trained
    attends: bool = False  # a task's features may be blended with those of earlier tasks


class Score(Record):
    rows: int
    accuracy: float
    macro_f1: float


class TaskRecord(Record):
    name: str
    labels: list[str]
    pairs: bool
    rows: int
    steps: int
    seconds: float
    score: Score | None = None  # on rows that it did not train on, when it was added
    draws_on: dict[str, float] = {}  # by earlier task, between 0 and 1
    free: float | None = None  # the share of hidden units that no task had claimed after it
    grew: bool = False  # the plug-ins were widened to make room for it


class TasksResult(Record):
    """A task model. It is stored in the header of the weights, so that the two change together."""

    format: int = FORMAT
    command: Literal["tasks add"] = "tasks add"
    model: str
    method: str
    settings: dict[str, Any]  # the method's
    max_length: int
    design: Design
    reliance: str  # what `draws_on` measures, as a sentence; empty if tasks draw on none in particular
    tasks: list[TaskRecord]
    warnings: list[str] = []  # of the latest task


class Sequence(Record):
    """One method over one order of the tasks, under one seed."""

    format: int = FORMAT
    method: str  # with its encoder, as in "ewc@frozen", unless that is its default
    encoder: str
    lr: float
    training: int = 1  # raised by a release that changes a default learning rate or width, or a method
    order: int  # from 0
    seed: int
    tasks: list[str]
    accuracy: Matrix
    macro_f1: Matrix
    draws_on: Matrix = []  # [task][earlier task]
    reliance: str = ""
    free: float | None = None
    seconds: float


class Figures(Record):
    """Of one score. Those that a method or a single task leaves undefined are None."""

    final: Estimate  # the mean over tasks, after the last
    learned: Estimate | None  # the mean over tasks, each just after its own stage
    forgetting: Estimate | None  # over all tasks but the last: the best score before the end, less the final
    backward: Estimate | None  # likewise: the final score, less that just after its own stage
    forward: Estimate | None  # over all tasks but the first: that score, less the method "separate"'s


class Standing(Record):
    method: str
    runs: int
    accuracy: Figures
    macro_f1: Figures
    seconds: float  # a run


class SequencesResult(Record):
    format: int = FORMAT
    command: Literal["tasks run"] = "tasks run"
    model: str
    source: str
    sizes: dict[str, tuple[int, int]]  # by task: its rows to train on, and to score
    settings: dict[str, Any]
    standings: list[Standing]
    runs: list[Sequence]
    warnings: list[str] = []


class TasksFolder(ResultFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.encoder = self.path / "encoder"
        self.weights = self.path / "tasks.safetensors"
        self.sequences = self.path / "sequences"

    def tasks(self) -> TasksResult:
        if self.started:
            self.require_command("tasks add")
        if not self.weights.is_file():
            raise InputError(f"{self.path} holds no task. Add one with `keeptune tasks add`.")
        try:
            with safe_open(self.weights, "np") as file:
                header = (file.metadata() or {}).get("tasks", "")
        except SafetensorError as error:
            raise damaged(self.weights, first_line(error)) from error
        return parse_record(self.weights, header, TasksResult)
