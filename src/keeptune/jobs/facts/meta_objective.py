"""A new scorer, and its objective: how well a learner answers after one step on the weighted document.

    θ′ = θ − α Σᵢ sᵢ ∇ℓᵢ(θ),   sᵢ = wᵢ / Σw,   loss = the answer's mean loss under θ′

With v the gradient of that loss at θ′, its exact derivative by sᵢ is −α ⟨v, ∇ℓᵢ(θ)⟩. One forward-mode pass
along v gives that for every token at once, so no graph of a gradient is ever built. From Seo, Lee and Yeo
(arXiv 2407.16920). Departures:

- The inner step is one of plain descent, as they publish it. Their code takes two of a modified AdamW.
- θ is the B of a fresh LoRA on every linear layer. Each row of a batch has its own, so rows go together.
- α is set by how much an unweighted step lowers a document's loss, which needs no tuning for each model.
"""

import copy
import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
from transformers.pytorch_utils import Conv1D

from keeptune.errors import InputError, first_line
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Tokens
from keeptune.models.modes import shared_copy
from keeptune.models.multimodal import is_multimodal
from keeptune.models.objectives import CausalLM, Prediction
from keeptune.models.scorer import token_weights

_FEWEST_LAYERS = 4


def new_scorer(backbone: Any, name: str, layers: int | Literal["all"] | None = None) -> Any:
    """It shares the frozen backbone's memory, and starts by giving every token the same weight."""
    depth = backbone.config.get_text_config().num_hidden_layers
    kept = depth if layers == "all" else layers or min(depth, max(_FEWEST_LAYERS, depth // 3))
    if kept > depth:
        raise InputError(f"layers is {layers}, but {name} has only {depth}. Give at most that.")
    body = shared_copy(backbone.get_decoder() if is_multimodal(backbone.config) else backbone.base_model)
    if not _shorten(body, kept) and layers:
        raise InputError(f"The layers of {name} cannot be cut short. Remove the setting layers.")
    config = copy.deepcopy(body.config)
    if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{name} cannot be a scorer: transformers has no token classifier of its family. Meta-train on "
            "another model; the scorer then serves any learner."
        )
    config.num_labels, config.classifier_dropout, config.use_cache = 1, 0.0, False
    with torch.device("meta"):
        scorer = MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)](config)
    setattr(scorer, scorer.base_model_prefix, body)
    for head in (child for child in scorer.children() if isinstance(child, nn.Linear)):
        for weight in head.to_empty(device=backbone.device).parameters():
            nn.init.zeros_(weight)
    return scorer.eval().requires_grad_(False)


def _shorten(body: Any, kept: int) -> bool:
    """Keep the first layers. False, and nothing changed, where a config could not describe the result."""
    depth, config = body.config.num_hidden_layers, body.config
    if kept == depth:
        return True
    stacks = [one for one in body.children() if isinstance(one, nn.ModuleList) and len(one) == depth]
    by_layer = {key for key, one in vars(config).items() if isinstance(one, list) and len(one) == depth}
    if len(stacks) != 1 or by_layer - {"layer_types", "no_rope_layers"}:
        return False
    del stacks[0][kept:]
    config.num_hidden_layers = kept
    for key in by_layer:
        setattr(config, key, getattr(config, key)[:kept])
    return True


class MetaObjective:
    """A batch holds documents, and its row ids index `questions`. A row is one target, at position 0."""

    def __init__(
        self, learner: Any, objective: CausalLM, questions: Sequence[Tokens], rank: int, seed: int
    ) -> None:
        self._learner, self._objective, self._questions = learner, replace(objective, packs=False), questions
        self.inner_lr = 0.0  # α
        generator = torch.Generator().manual_seed(seed)
        self.downs: dict[nn.Module, Tensor] = {}  # each layer's A, as [inputs, rank]
        self._outputs: list[int] = []
        for layer in learner.base_model.modules():
            if isinstance(layer, nn.Linear | Conv1D):
                inputs, outputs = (layer.weight if isinstance(layer, Conv1D) else layer.weight.T).shape
                bound = 1 / math.sqrt(inputs)
                down = torch.empty(inputs, rank).uniform_(-bound, bound, generator=generator)
                self.downs[layer] = down.to(learner.device)
                self._outputs.append(outputs)

    @staticmethod
    def batch(documents: Sequence[Tokens], rows: Sequence[int]) -> Batch:
        batch = collate([documents[row] for row in rows], rows)
        weights = torch.zeros_like(batch.weights)
        weights[:, 0] = 1
        return batch.with_weights(weights)

    def split(self, batch: Batch) -> list[Batch]:
        return self._objective.split(batch)

    def calibrate(self, batch: Batch, fall: float) -> None:
        """Set α so that, to first order, an unweighted step takes `fall` nats off the median document."""
        squares: list[float] = []
        for part in self.split(batch):
            text = _as_text(part)
            gradients = self._gradients(
                text, self._zeros(part), text.weights / text.weights.sum(1, keepdim=True)
            )
            squares += sum(gradient.square().sum((1, 2)) for gradient in gradients).tolist()  # type: ignore[union-attr]
        self.inner_lr = fall / float(torch.tensor(squares).median())

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[rows, positions]: the weight of the token that each position predicts."""
        return functional.pad(token_weights(model, batch.inputs, self._objective.placement)[:, 1:], (0, 1))

    def predict(self, model: nn.Module, batch: Batch) -> Prediction:
        weights = self.logits(model, batch) * _as_text(batch).weights
        return Prediction(self.answer_losses(batch, weights), weights)

    def answer_losses(self, batch: Batch, weights: Tensor) -> Tensor:
        """[rows], and differentiable by `weights`. With no weight at all, the learner takes no step."""
        text, start = _as_text(batch), self._zeros(batch)
        normalised = weights / (weights.sum(1, keepdim=True) + 1e-6)
        stepped = [
            -self.inner_lr * gradient for gradient in self._gradients(text, start, normalised.detach())
        ]
        asked = collate([self._questions[row] for row in batch.row_ids.tolist()]).to(weights.device)
        means = asked.weights / asked.weights.sum(1, keepdim=True)
        if not normalised.requires_grad:
            return (self._losses(asked, stepped) * means).sum(1)
        losses = (self._losses(asked, [up.requires_grad_() for up in stepped]) * means).sum(1)
        slopes = self._directional_derivatives(
            text, start, torch.autograd.grad(losses.sum(), stepped, materialize_grads=True)
        )
        linear = -self.inner_lr * (normalised * slopes).sum(1)
        return losses.detach() + (linear - linear.detach())

    def _zeros(self, batch: Batch) -> list[Tensor]:
        """Each layer's B, as [rows, rank, outputs]."""
        pairs = zip(self.downs.values(), self._outputs, strict=True)
        return [down.new_zeros(len(batch), down.shape[1], outputs) for down, outputs in pairs]

    def _losses(self, batch: Batch, ups: Sequence[Tensor]) -> Tensor:
        """[rows, positions], and zero where there is no weight."""
        with ExitStack() as hooks:
            for (layer, down), up in zip(self.downs.items(), ups, strict=True):
                hooks.enter_context(layer.register_forward_hook(partial(_adapt, down, up)))
            losses = self._objective.predict(self._learner, batch).losses
        return torch.zeros_like(batch.weights).index_put((batch.weights != 0,), losses)

    def _gradients(self, batch: Batch, ups: Sequence[Tensor], normalised: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            leaves = [up.detach().requires_grad_() for up in ups]
            return torch.autograd.grad(
                (self._losses(batch, leaves) * normalised).sum(), leaves, materialize_grads=True
            )

    def _directional_derivatives(
        self, batch: Batch, ups: Sequence[Tensor], direction: Sequence[Tensor]
    ) -> Tensor:
        """[rows, positions]: how fast each token's loss changes along `direction`."""
        # The fused kernels of attention have no forward-mode derivative.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), forward_ad.dual_level():
            with warnings.catch_warnings(action="ignore"):  # torch scripts its own rules on first use
                duals = [forward_ad.make_dual(up, along) for up, along in zip(ups, direction, strict=True)]
            try:
                slopes = forward_ad.unpack_dual(self._losses(batch, duals)).tangent
            except NotImplementedError as error:
                raise InputError(
                    f"This model has a part with no forward-mode derivative ({first_line(error)}). "
                    "Meta-train on another model; the scorer then serves any learner."
                ) from error
        assert slopes is not None
        return slopes


def even_weights(batch: Batch) -> Tensor:
    """1 at each position of a batch of documents that has a next token."""
    return functional.pad(batch.inputs["attention_mask"][:, 1:], (0, 1)).float()


def _as_text(batch: Batch) -> Batch:
    """The documents with every token as a target."""
    return batch.with_weights(even_weights(batch))


def _adapt(down: Tensor, up: Tensor, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    # Some families flatten the rows before a layer.
    inputs = arguments[0].reshape(len(up), -1, len(down))
    return output + (inputs @ down @ up).view_as(output)
