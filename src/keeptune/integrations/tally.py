"""The log of each optimiser step. A trainer tells its callbacks only a mean loss, and only now and then."""

import math
import time
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from keeptune.integrations.rows import IGNORED
from keeptune.runs.records import StepLog


class Tally:
    """Overhears the forward passes of one step."""

    def __init__(self, model: nn.Module) -> None:
        self.rate = 0.0
        self.extra: dict[str, float] = {}
        self.trainer_loss: float | None = None  # the loss that was differentiated, where it is known
        self._summed_loss = 0.0
        self._labelled = self._unlabelled = 0
        self._started = time.monotonic()
        self._hook: RemovableHandle = model.register_forward_hook(self._count, with_kwargs=True)

    def stop_listening(self) -> None:
        self._hook.remove()

    def log(self, step: int) -> StepLog:
        """Where the trainer keeps the labels from the model, the loss is NaN and every token counts."""
        overheard = self._summed_loss / self._labelled if self._labelled else math.nan
        return StepLog(
            step=step,
            lr=self.rate,
            loss=overheard if self.trainer_loss is None else self.trainer_loss,
            extra=self.extra,
            tokens=self._labelled or self._unlabelled,
            seconds=time.monotonic() - self._started,
        )

    def _count(self, _: nn.Module, __: object, inputs: dict[str, Any], output: Any) -> None:
        loss = getattr(output, "loss", None)
        if inputs.get("labels") is None or loss is None:
            if (ids := inputs.get("input_ids")) is not None:
                mask = inputs.get("attention_mask")
                self._unlabelled += int(mask.sum()) if mask is not None and mask.ndim == 2 else ids.numel()
        elif tokens := int((inputs["labels"][..., 1:] != IGNORED).sum()):
            denominator = inputs.get("num_items_in_batch")
            self._summed_loss += loss.item() * (tokens if denominator is None else int(denominator))
            self._labelled += tokens


def with_logged_loss(log: list[StepLog], loss: float) -> list[StepLog]:
    """Give the trainer's logged mean to the steps since its last one whose own loss is unknown."""
    known = len(log)
    while known and math.isnan(log[known - 1].loss):
        known -= 1
    return log[:known] + [entry.model_copy(update={"loss": loss}) for entry in log[known:]]
