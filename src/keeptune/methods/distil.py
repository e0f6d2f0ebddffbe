"""Learning the new data from a teacher's whole distribution. `repair` stacks it with the anchor.

task loss = mean over targets of KL(teacher || model)
"""

from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.models.modes import evaluating
from keeptune.models.objectives import Prediction, forward_kl
from keeptune.train.method import Method, Stage


class Distil(Method):
    name = "distil"

    def __init__(self, teacher: nn.Module) -> None:
        super().__init__()
        self._teacher = teacher

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        self._stage = stage
        return model

    def overhead(self) -> float:
        assert self._stage.language
        return 0.25 * self._stage.language.tokens_per_step

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        with evaluating(self._teacher):
            teacher = self._stage.objective.logits(self._teacher, batch).log_softmax(-1)
        return forward_kl(teacher, prediction.logits)
