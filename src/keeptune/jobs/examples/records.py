"""What the `examples` commands store and return."""

import os
from typing import Any, Literal

from keeptune.runs.folder import ResultFolder
from keeptune.runs.records import FORMAT, Record

Kind = Literal["images", "labelled text", "language"]


class Exhibit(Record):
    row: int  # from 0, in the user's order
    place: str  # its file or line
    label: str | None
    predicted: str | None  # by the first seed's final model
    forgetting_events: int
    never_learned: bool
    confidence: float
    text: str | None = None  # its start
    png: str | None = None  # base64


class TokenCount(Record):
    token: str
    occurrences: int
    forgetting_events: int


class Outcome(Record):
    """One training run."""

    format: int = FORMAT
    seed: int
    seconds: float
    trained: int  # the targets that it trained on, over all steps
    test: float | None = None  # accuracy on the test rows, or for a language model their loss


class RankResult(Record):
    format: int = FORMAT
    command: Literal["examples rank"] = "examples rank"
    kind: Kind
    data: str
    model: str
    method: str
    epochs: int
    rows: int
    classes: dict[str, int]  # rows by label; empty for a language model
    runs: list[Outcome]
    unforgettable: list[float]  # the share of rows, over the first seed, the first two, and so on
    never_learned: int  # rows, in at least one seed
    histogram: list[int]  # rows by their forgetting events over all seeds, without the never learned
    data_map: list[tuple[float, float, int]]  # a sample of rows: variability, confidence, forgetting events
    agreement: list[list[float | None]]  # Pearson's r of the seeds' scores; None where one does not vary
    galleries: dict[Literal["unforgettable", "most forgotten", "likely mislabelled"], list[Exhibit]]
    tokens: list[TokenCount] = []  # of a language model: those most often forgotten
    warnings: list[str] = []


class Retraining(Record):
    rows: int
    tests: list[float]  # by seed, as `Outcome.test`


class PruneResult(Record):
    command: Literal["examples prune"] = "examples prune"
    kind: Kind
    out: str
    rows: int
    removed: int
    forgettable_removed: int  # those among them that were not unforgettable
    kept: dict[str, int]  # rows by label
    verification: dict[Literal["all", "pruned", "random"], Retraining] = {}
    warnings: list[str] = []


class Alternation(Record):
    """Accuracy on both halves, before training and after every epoch. The first half is trained on first."""

    halves: tuple[str, str]
    rows: int  # in each
    accuracy: list[tuple[float, float]]


class AlternateResult(Record):
    format: int = FORMAT
    command: Literal["examples alternate"] = "examples alternate"
    data: str
    model: str
    epochs: int  # a turn
    settings: dict[str, Any]
    experiments: dict[Literal["random", "by forgetting"], Alternation]
    warnings: list[str] = []


class ExamplesFolder(ResultFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.table = self.path / "examples.csv"
        self.seeds = self.path / "seeds"
