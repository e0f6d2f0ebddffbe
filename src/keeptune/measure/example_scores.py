"""An example's scores: from one presentation, and from the tables that trackers keep."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Scores = dict[str, np.ndarray]


def observe(logits: Tensor, labels: Tensor) -> Tensor:
    """[examples, 5]: if it counts, if it is right, the margin, EL2N, and the label's probability."""
    logits, index = logits.float(), labels.clamp(min=0)[:, None]
    margin = logits.gather(1, index)[:, 0] - logits.scatter(1, index, -torch.inf).amax(1)
    probabilities = logits.softmax(1)
    confidence = probabilities.gather(1, index)
    el2n = probabilities.scatter_(1, index, confidence - 1).norm(dim=1)
    return torch.stack([labels >= 0, logits.argmax(1) == labels, margin, el2n, confidence[:, 0]], 1)


def over_runs(states: Sequence[dict[str, Tensor]]) -> Scores:
    size = max(len(state["right"]) for state in states)

    def each(name: str) -> Any:
        return (np.pad(state[name].numpy(), (0, size - len(state[name]))) for state in states)

    def total(name: str) -> Any:
        return sum(each(name))

    seen, events = total("presentations"), total("forgetting")
    learned, met = (
        sum((one > 0).astype(np.int16) for one in each(name)) for name in ("learning", "presentations")
    )
    # A run that never learned an example counts as all of its presentations, above any real count.
    missed = sum(
        np.where(one, 0, count) for one, count in zip(each("learning"), each("presentations"), strict=True)
    )

    def mean(name: str, over: Any) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.divide(total(name), over, dtype=np.float32)

    confidence = mean("confidence", seen)
    return {
        "presentations": seen,
        "forgetting_events": events,
        "forgetting_score": events + missed,
        "learning_events": total("learning"),
        "first_learned": mean("first_learned", learned),
        "never_learned": learned < met,
        "unforgettable": (learned == len(states)) & (events == 0),
        "margin": mean("margin", met),
        "aum": mean("margins", seen),
        "el2n": mean("el2n", seen),
        "confidence": confidence,
        "variability": np.sqrt(np.maximum(mean("confidence_squared", seen) - confidence**2, 0)),
    }
