"""Entropy-adaptive fine-tuning: do not force a target on the model where it is sure of its answer.

    a target's loss is multiplied by (H / ln top) ** strength

H is the entropy of the model's own `top` likeliest answers, renormalised, and no gradient flows through
it. From arXiv 2601.02151. The logged loss is the weighted one. Departures:

- They divide by 3, which is ln 20 rounded. A classifier with fewer labels than `top` uses its own number.
- `strength` is 1 in their rule.
"""

import math

import torch
from pydantic import Field
from torch import Tensor

from keeptune.inputs.batch import Batch
from keeptune.models.objectives import Prediction
from keeptune.train.method import Method, MethodSettings


class EAFTSettings(MethodSettings):
    strength: float = Field(1.0, ge=0)
    top: int = Field(20, ge=2)


class EAFT(Method):
    name = "eaft"
    Settings = EAFTSettings
    shardable = True
    sweep = ({"strength": 1.0}, {"strength": 2.0}, {"strength": 0.5})
    zero_strength = {"strength": 0.0}

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        logits = prediction.logits.detach()
        top = min(self.settings.top, logits.shape[-1])
        entropy = torch.special.entr(logits.topk(top).values.softmax(-1)).sum(-1)  # [targets]
        return prediction.losses * (entropy / math.log(top)) ** self.settings.strength
