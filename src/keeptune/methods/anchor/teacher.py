"""What the starting model writes and predicts. Runs that start from it share that through the cache."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from keeptune import processes
from keeptune.inputs.batch import Batch
from keeptune.models.losses import TOP_TOKENS, top_tokens
from keeptune.models.modes import evaluating, onloaded
from keeptune.models.objectives import local_micro_batches
from keeptune.runs.cache import is_cached, read_cached
from keeptune.train.method import Stage

FORWARD_COST = 0.33  # of a token that the starting model reads, in trained tokens


def _key(stage: Stage, inputs: object) -> object | None:
    # Several processes may have different caches, and all must compute or none.
    if not (stage.language and stage.language.base_digest) or processes.count() > 1:
        return None
    return [stage.language.base_digest, stage.objective, TOP_TOKENS, inputs]


def once(stage: Stage, inputs: object, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Through the cache. What `compute` returns must depend on `inputs` and the starting model alone."""
    if (key := _key(stage, inputs)) is None:
        return compute()
    return read_cached("anchor", key, lambda path: save_file(compute(), path), _read)


def _read(path: Path) -> dict[str, Tensor]:
    return load(path.read_bytes())  # not mapped, since the entry may be evicted


def was_computed(stage: Stage, inputs: object) -> bool:
    key = _key(stage, inputs)
    return key is not None and is_cached("anchor", key)


def from_teacher(stage: Stage, inputs: object, compute: Callable[[], Sequence[Any]]) -> list[Tensor]:
    """`once`, for work that runs the starting model and gives tensors or lists of tokens."""

    def numbered() -> dict[str, Tensor]:
        assert stage.reference
        with onloaded(stage.reference):
            return {str(index): torch.as_tensor(one) for index, one in enumerate(compute())}

    found = once(stage, inputs, numbered)
    return [found[str(index)] for index in range(len(found))]


def predictions(stage: Stage, batch: Batch) -> list[Tensor]:
    """For each row, the starting model's soft targets at the positions with a weight."""
    assert stage.reference
    tables: dict[int, Tensor] = {}
    with evaluating(stage.reference):
        for part, factor in local_micro_batches(stage.objective, stage.reference, batch):
            table = top_tokens(stage.objective.logits(stage.reference, part)).cpu()
            by_row = torch.split(table, part.weights.count_nonzero(1).tolist())
            tables |= dict(zip(part.row_ids.tolist(), by_row, strict=True)) if factor else {}
    tables = dict(processes.pooled((row, table.clone()) for row, table in tables.items()))
    return [tables[row] for row in batch.row_ids.tolist()]
