"""Running a trainer's model without the trainer noticing, and keeping the model that it started from."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keeptune.models.modes import TRAINER_WRAPPERS, inner_model, seeded, shared_copy

Wrappers = dict[tuple[nn.Module, str], Any]  # by module and attribute


@contextmanager
def keyed_randomness(seed: int) -> Iterator[None]:
    """A user's collator or data set may draw from any of the three global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    try:
        with seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def wrappers_of(model: Any) -> Wrappers:
    owners = {model, inner_model(model)}
    return {(owner, name): vars(owner).get(name) for owner in owners for name in TRAINER_WRAPPERS}


@contextmanager
def wrapped(model: Any, wrappers: Wrappers) -> Iterator[None]:
    present = wrappers_of(model)

    def put(wanted: Wrappers) -> None:
        for owner, name in present:
            vars(owner).pop(name, None)
            if wrapper := wanted.get((owner, name)):
                vars(owner)[name] = wrapper

    put(wrappers)
    try:
        yield
    finally:
        put(present)


def unwrapped(model: Any) -> AbstractContextManager[None]:
    """Put aside the trainer's `forward`, whose precision would round this model unlike the starting one."""
    return wrapped(model, {})


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def frozen_copy(model: nn.Module) -> nn.Module:
    """A snapshot of the model. Only the weights that will be trained are held twice."""
    copy = shared_copy(model)
    for weight in trained_weights(copy).values():
        weight.data = weight.data.clone()
    for name, weight in model.named_parameters():
        # A quantised weight keeps its scales in a class of its own, which a plain parameter lacks.
        if type(weight) is not nn.Parameter and not weight.requires_grad:
            path, _, leaf = name.rpartition(".")
            setattr(copy.get_submodule(path), leaf, weight)
    return copy.eval().requires_grad_(False)


def adapter_names(model: nn.Module) -> list[str]:
    """An adapter's first weights are random, so another process cannot be expected to draw the same."""
    return list(trained_weights(model)) if inner_model(model) is not model else []


def weights_digest(model: Any, without: list[str], tokens: int) -> str:
    """Rows past the first `tokens` are left out: resizing the embeddings draws them anew in each process."""
    content, embedded = hashlib.sha256(), model.get_input_embeddings().weight.shape[:1]
    for name, weight in model.named_parameters():
        if name not in without:
            known = weight[:tokens] if weight.shape[:1] == embedded else weight
            content.update(known.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()


def assign(model: nn.Module, weights: dict[str, Tensor]) -> None:
    with torch.no_grad():
        for name, weight in weights.items():
            model.get_parameter(name).copy_(weight)


@contextmanager
def rewound(model: nn.Module, reference: nn.Module) -> Iterator[None]:
    """Give `model` its starting weights for a moment, where a checkpoint has already replaced them."""
    moved: dict[str, Tensor] = {
        name: weight.detach().to("cpu", copy=True)
        for name, weight in trained_weights(model).items()
        if not torch.equal(weight, reference.get_parameter(name))
    }
    assign(model, {name: reference.get_parameter(name) for name in moved})
    try:
        yield
    finally:
        assign(model, moved)
