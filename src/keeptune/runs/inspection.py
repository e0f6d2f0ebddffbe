"""What `inspect` finds in a pair of models."""

from keeptune.runs.records import Record


class Inspection(Record):
    layers: list[dict[str, float | None]]  # for each block, its figures by name; None where undefined
    summary: dict[str, float | None]  # one figure of each kind, for the whole model
