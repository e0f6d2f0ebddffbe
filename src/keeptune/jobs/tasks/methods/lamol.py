"""LAMOL: one language model answers every task, and writes its own rows of the old ones to rehearse.

    loss = the answers' loss + weight · the loss of the whole rows

From Sun, Ho and Lee (arXiv 1909.03329). Departures:

- A row begins with its task's name, in place of a new token for each task.
- Rows are sampled from the whole distribution, not from the top 20 tokens.
- The answer is the likeliest of the task's labels, and is not generated freely.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import Field
from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Labelled
from keeptune.models.generate import generate
from keeptune.models.objectives import Objective
from keeptune.train.method import Method, MethodSettings

_ASK = "\nAnswer:"
_ROWS_AT_ONCE = 64


class LamolSettings(MethodSettings):
    share: float = Field(0.2, ge=0)  # γ: rows written, per row of the new task
    weight: float = Field(0.25, ge=0)  # λ


class Lamol(Method):
    name = "lamol"
    Settings = LamolSettings

    def weigh_targets(self, step: int, model: nn.Module, batch: Batch) -> Tensor:
        """A batch comes with weights on its answers."""
        whole = batch.inputs["attention_mask"].roll(-1, 1).float()
        whole[:, -1] = 0
        return batch.weights / batch.weights.sum() + self.settings.weight * whole / whole.sum()


def as_tokens(task: str, row: Labelled, encoder: Encoder, length: int) -> Tokens:
    """The text is cut to `length` tokens, so that the answer always fits."""
    text = " ".join(filter(None, [row.pair and f"{row.pair}:", row.text]))
    asked = opening(task, encoder) + encoder.bare(" " + " ".join(text.split()))[:length] + encoder.bare(_ASK)
    answer = encoder.bare(f" {row.label}") + encoder.end
    return Tokens(asked + answer, [False] * len(asked) + [True] * len(answer))


def opening(task: str, encoder: Encoder) -> list[int]:
    return encoder.prefix + encoder.bare(f"Task {task}:")


def written_rows(
    model: Any,
    objective: Objective,
    encoder: Encoder,
    task: str,
    labels: Sequence[str],
    count: int,
    tokens: int,
    seed: int,
) -> list[Labelled]:
    """Of `count` tries, those that end with one of the task's labels."""
    rows = []
    for first in range(0, count, _ROWS_AT_ONCE):
        prompts = [opening(task, encoder)] * min(_ROWS_AT_ONCE, count - first)
        for ids in generate(model, objective, prompts, tokens, seed + first, encoder.end):
            text, _, label = encoder.decode([one for one in ids if one not in encoder.end]).partition(_ASK)
            if text.strip() and label.strip() in labels:
                rows.append(Labelled(text.strip(), label.strip()))
    return rows
