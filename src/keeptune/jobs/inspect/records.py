"""What `inspect` finds in a pair of models, and the folder that holds it."""

from typing import Literal

from keeptune.runs.atomic import write_text
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import FORMAT, Fault, Record

COMMAND = "inspect"

Figures = dict[str, float | None]  # by name; None where undefined

# The keys of `Inspection.summary`.
FIGURES = {
    "cka": "Similarity of hidden states (CKA)",
    "activation_shift": "Relative change of hidden states",
    "attention_entropy": "Attention entropy",
    "attention_shift": "Share of attention that moved",
    "knowledge_entropy": "Knowledge entropy",
    "update_norm": "Relative size of the update",
    "effective_rank": "Effective rank of the update",
    "intruders": "Intruder dimensions",
    "storage_spread": "Spread of storage over layers",
    "update_spread": "Spread of the update over layers",
}


class MatrixUpdate(Record):
    """The change of one linear layer's weight."""

    layer: int
    name: str  # within its block
    full_rank: int
    update_norm: float | None  # relative to the weight before
    effective_rank: float
    stable_rank: float
    intruders: int


class Inspection(Record):
    layers: list[Figures]  # for each block
    summary: Figures  # one figure of each kind, for the whole model
    outside: Figures = {}  # the embeddings, the final norm and the head, together
    matrices: list[MatrixUpdate] = []  # those that changed
    loss_before: float | None = None
    loss_after: float | None = None
    notes: list[str] = []  # why a figure is missing, or needs care


class InspectResult(Inspection):
    """What `inspect` returns, `--json` prints and `result.json` holds."""

    format: int = FORMAT
    command: Literal["inspect"] = "inspect"
    before: str
    after: str
    data: str | None  # None for the built-in prose
    items: int
    tokens: int  # that carry loss
    faults: list[Fault] = []
    warnings: list[str] = []  # about the data, so they can quote it


class InspectionFolder(RunFolder):
    def inspection(self) -> InspectResult:
        return self._last_record(InspectResult, "inspection")

    def store(self, result: InspectResult, page: str) -> None:
        write_text(self.report, page)
        write_text(self._result, result.model_dump_json(indent=2))
