"""What `keeptune data` finds in a file."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import numpy as np
from pydantic import ValidationInfo, field_validator

from keeptune.runs.records import Record


class RowFault(Record):
    file: str
    line: int
    reason: str


class Example(Record):
    """One row, or with a model one window of it."""

    # Both are empty where the preview is of one file, so that equal rows give equal examples.
    source: str  # of those that were given: a file, a folder or a data set
    file: str
    line: int
    text: str  # what the model sees
    trained: str | None = None  # the text of the tokens that carry loss
    trained_spans: list[tuple[int, int]] | None = None  # where they lie in `text`, in characters
    rejected: str | None = None  # of a preference pair, the answer that is not trained


def fair_share(examples: Sequence[Example], most: int) -> list[Example]:
    """The first of each source, as evenly as they allow and in their order. Every source gets one."""
    ranks = [rank for _, alike in groupby(examples, lambda one: one.source) for rank, _ in enumerate(alike)]
    taken = sorted(range(len(ranks)), key=ranks.__getitem__)[: max(most, ranks.count(0))]
    return [examples[index] for index in sorted(taken)]


class Lengths(Record):
    unit: Literal["tokens", "characters"]
    shortest: int
    median: int
    longest: int
    total: int

    @classmethod
    def of(cls, ordered: np.ndarray, unit: Literal["tokens", "characters"]) -> "Lengths":
        shortest, median, longest = ordered[[0, len(ordered) // 2, -1]].tolist()
        return cls(unit=unit, shortest=shortest, median=median, longest=longest, total=int(ordered.sum()))


class Preview(Record):
    file: str
    detected: str
    rows: int  # those that are usable
    skipped: list[RowFault]
    truncated: list[RowFault] = []
    duplicates: int  # rows that repeat an earlier one
    overlap: dict[str, int]  # by probe file, the rows that are also in it
    lengths: Lengths  # of whole rows
    max_length: int | None = None
    window: int | None = None  # the most tokens in a part of a document
    windows: int | None = None  # the rows, once long documents are cut
    notes: list[str]
    examples: list[Example]

    @field_validator("examples")
    @classmethod
    def _unnamed_if_alone(cls, examples: list[Example], given: ValidationInfo) -> list[Example]:
        unnamed = {"source": "", "file": ""}
        return [one.model_copy(update=unnamed) if one.file == given.data["file"] else one for one in examples]
