"""Orthogonal subspace fine-tuning: freeze each matrix's largest singular directions, and train the rest.

    W = U_high S_high V_high + U_low S_low V_low

Only the low factors are trained, and they stay orthogonal to the high ones, so the update neither reads
nor writes along the frozen directions. From Nayak et al. (arXiv 2504.07097), through PEFT. Departures:

- PEFT projects the gradients, which Adam's scaling of each coordinate then turns back towards the frozen
  directions. Here the step that Adam took is projected too.
- The same share is frozen in every linear layer. Embeddings, norms and a language model's head are not
  trained. A classifier's head is trained whole, since it may have new labels to learn.
"""

from typing import Any

import torch
from peft import OSFConfig, get_peft_model
from peft.tuners.osf.layer import OSFLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.pytorch_utils import Conv1D

from keeptune import progress
from keeptune.errors import InputError
from keeptune.models.multimodal import towers
from keeptune.train.method import Method, MethodSettings, Stage

_ADAPTER = "default"


class OSFSettings(MethodSettings):
    frozen: float = Field(0.5, gt=0, lt=1)  # the share of each matrix's singular directions


class OSF(Method):
    name = "osf"
    Settings = OSFSettings
    takes_lora = False
    # These measure or move the weights that this one replaces by factors.
    conflicts = frozenset({"anchor", "ewc", "l2-sp", "lines", "recadam", "weight-averaging"})
    sweep = ({"frozen": 0.5}, {"frozen": 0.8}, {"frozen": 0.2})
    exempt = frozenset({"zero strength", "lora", "gpt-2"})

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        targets, head = _suitable_layers(model, self.settings.frozen), _classifier_head(model)
        self._parameters = sum(weight.numel() for weight in model.parameters())
        self._tokens = stage.language.tokens_per_step if stage.language else 0
        progress.note("Splitting each weight into its singular directions.")
        config = OSFConfig(effective_rank=self.settings.frozen, target_modules=targets)
        wrapped = get_peft_model(model, config)
        for weight in head:
            weight.requires_grad_(True)
        self._layers: list[Any] = [layer for layer in wrapped.modules() if isinstance(layer, OSFLayer)]
        return wrapped

    def overhead(self) -> float:
        # In multiplications. Plain training takes three a parameter for each token.
        per_token = per_step = 0
        for layer in self._layers:
            inputs, outputs = layer.in_features, layer.out_features
            high = layer.effective_rank[_ADAPTER]
            low = min(inputs, outputs) - high
            # PEFT adds a product of twice the trained rank, and the frozen weight needs no gradient.
            per_token += 6 * low * (inputs + outputs) - inputs * outputs
            per_step += 4 * low * high * (inputs + outputs)  # projecting the gradient, and the step
        return max(0.0, (self._tokens * per_token + per_step) / (3 * self._parameters))

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        # The factors were orthogonal before the step, so to project them is to project the step.
        with torch.no_grad():
            for layer in self._layers:
                factors = layer.osf_svd_params[_ADAPTER]
                left, right = factors["U_low"], factors["V_low"].T  # [outputs or inputs, trained rank]
                # PEFT keeps the high vectors only where the low ones do not span all the rest.
                if _ADAPTER in layer._osf_U_high:
                    left -= _along(layer._osf_U_high[_ADAPTER], left)
                else:
                    left.copy_(_along(layer._osf_U_low_init[_ADAPTER], left))
                if _ADAPTER in layer._osf_V_high:
                    right -= _along(layer._osf_V_high[_ADAPTER].T, right)
                else:
                    right.copy_(_along(layer._osf_V_low_init[_ADAPTER].T, right))


def _along(basis: Tensor, vectors: Tensor) -> Tensor:
    return basis @ (basis.T @ vectors)


def _classifier_head(model: Any) -> list[Tensor]:
    if model.get_output_embeddings() is not None:
        return []
    body = set(model.base_model.parameters())
    return [weight for weight in model.parameters() if weight not in body]


def _suitable_layers(model: Any, frozen: float) -> list[str]:
    layers = list(model.modules())
    if any(isinstance(layer, BaseTunerLayer) for layer in layers):
        raise InputError("osf trains factors of the whole weights, so it cannot go with LoRA. Add --lora 0.")
    if any(isinstance(layer, Conv1D) for layer in layers):
        raise InputError(
            "osf needs linear layers, and PEFT cannot split the Conv1D layers that this model has, as GPT-2 "
            "does. Choose another --method."
        )
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    body -= {part for one in towers(model).values() if isinstance(one, nn.Module) for part in one.modules()}
    linear = {name: one for name, one in model.named_modules() if isinstance(one, nn.Linear) and one in body}
    # A gate with one output has nothing to split.
    ranks = {name: rank for name, one in linear.items() if (rank := min(one.weight.shape)) > 1}
    if not ranks:
        raise InputError("osf needs linear layers with two or more directions. Choose another --method.")
    least = min(ranks.values())
    if int(frozen * least) < 1:
        raise InputError(
            f"osf would freeze nothing in a layer of {least} directions. Raise its setting frozen "
            f"above {1 / least:.3g}."
        )
    return list(ranks)
