"""What a method for tasks in sequence adds to the method protocol.

One lives for one task. Its `state` is what it remembers of the tasks so far: that is stored with the model,
and given to `load_state` before `prepare` when the next task arrives.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from keeptune.inputs.batch import Batch
from keeptune.jobs.tasks.models.network import TaskModel
from keeptune.jobs.tasks.models.objective import TaskObjective
from keeptune.jobs.tasks.records import Mode
from keeptune.train.method import Method, Stage


@dataclass(frozen=True, kw_only=True)
class TaskStage(Stage):
    objective: TaskObjective
    task: int
    rows: Batch  # all that it trains on
    steps_per_epoch: int


class TaskMethod(Method):
    encoders: ClassVar[tuple[Mode, ...]] = ("adapter", "full", "frozen")  # the usual one first
    warm_head: ClassVar[bool] = True  # a label's weights may start from an earlier task's of the same name
    reliance = ""  # what `draws_on` measures
    memory: dict[str, Tensor]

    def __init__(self, settings: Any = None) -> None:
        super().__init__(settings)
        self.memory = {}

    def design(self) -> dict[str, Any]:
        """The fields of `Design` that it sets."""
        return {}

    def prepare(self, model: Any, stage: Any) -> TaskModel:
        self.model: TaskModel = model
        self.stage: TaskStage = stage
        self.begin()
        return model

    def begin(self) -> None:
        """`self.model` has the new task's parts, and `self.stage` its rows."""

    def draws_on(self) -> list[float]:
        """After the stage: for each earlier task, how much the new one uses it."""
        return []

    def state(self) -> dict[str, Tensor]:
        return self.memory

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.memory = dict(state)


class Naive(TaskMethod):
    """Goes on training, with no protection."""

    name = "naive"


class Joint(TaskMethod):
    """Trains on all tasks at once, and so only in `tasks run`. It is the usual upper bound."""

    name = "joint"

    def begin(self) -> None:
        self.model.heads.requires_grad_(True)
