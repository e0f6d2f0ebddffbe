"""Reading once what rows have in common at their start, such as a system prompt.

The rows become a tree with a node for each different prefix. The model reads the nodes as one sequence,
under a mask that lets each see only its own prefix, which gives every row's outputs and gradients exactly.
"""

import sys
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

# Every node attends under one mask, where packed rows attend one at a time. Less does not pay for that.
_LEAST_SPARED = 0.2
_WINDOWS = "sliding_window", "attention_chunk_size", "window_size", "max_position_embeddings"


def reach(model: Any) -> int:
    """The most nodes in a tree. Its mask replaces the model's own, so no window may have a part to play."""
    config = model.config.get_text_config()
    sizes = (getattr(config, name, None) for name in _WINDOWS)
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=sys.maxsize)


def _shared_length(rows: Sequence[list[int]]) -> int:
    return len(commonprefix(rows))


def size(rows: Sequence[list[int]]) -> int:
    ordered = sorted(rows)
    return sum(
        len(row) - _shared_length([row, last]) for row, last in zip(ordered, [[], *ordered], strict=False)
    )


def pays(rows: Sequence[list[int]]) -> bool:
    return size(rows) <= (1 - _LEAST_SPARED) * sum(map(len, rows))


def groups(rows: Sequence[list[int]], most: int) -> list[list[int]]:
    """The rows' indices, in trees of at most `most` nodes. A longer row stands alone."""
    found: list[list[int]] = []
    nodes = 0
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        row = rows[index]
        nodes += len(row) - (_shared_length([row, rows[found[-1][-1]]]) if found else 0)
        if found and nodes <= most:
            found[-1].append(index)
        else:
            found.append([index])
            nodes = len(row)
    return found


def tree_inputs(rows: Sequence[list[int]], device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
    """The model's inputs, and the node of each token of each row, in the rows' order."""
    nodes: dict[tuple[int, int, int], int] = {}  # by parent, token and position
    paths = []
    for row in rows:
        path = [-1]
        for position, token in enumerate(row):
            path.append(nodes.setdefault((path[-1], token, position), len(nodes)))
        paths.append(torch.tensor(path[1:]))
    _, ids, positions = torch.tensor([*nodes], device=device).T
    inputs = {"input_ids": ids[None], "position_ids": positions[None]}
    if len(rows) > 1:  # a row alone may be of any length, and takes the model's own mask
        seen = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)  # [queries, keys]
        for members in paths:
            seen[members[:, None], members] = True
        # A node is numbered after its ancestors, so the lower triangle leaves out its descendants.
        mask = torch.where(seen.tril().to(device), 0.0, torch.finfo(torch.bfloat16).min)
        inputs["attention_mask"] = mask[None, None]
    return inputs, torch.cat(paths).to(device)
