"""Loading what a run made, for the few models that plain transformers cannot load."""

import os
from typing import Any

import torch

from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelSource
from keeptune.setup.run import guarded


def load(model: str | os.PathLike[str], *, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """The model of a run folder, a model folder or a hub id, in fp32 on the CPU, and its tokenizer."""
    with guarded():
        source = ModelSource(model, trust_remote_code)
        return source.load(choose_placement("cpu"), torch.float32), source.tokenizer
