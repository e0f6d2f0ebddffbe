"""Train-Attention: a meta-trained scorer says which tokens of a document are worth learning.

    loss = mean over documents of Σ wᵢ ℓᵢ / Σ wᵢ

From Seo, Lee and Yeo (arXiv 2407.16920), who call the resulting model TAALM. Departures:

- Weights pass through the text's characters, so the scorer need not share the learner's tokenizer.
- A control token, which the scorer never saw, gets its document's mean weight.
- Old rows that another method mixes in keep their even weights, and their share of the batch.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.inputs.spans import Spans, carried, located
from keeptune.methods.rehearsal import OLD_ROW
from keeptune.methods.weighting import scoring_cost
from keeptune.models.objectives import CausalLM
from keeptune.models.scorer import Scorer
from keeptune.runs.cache import remembered
from keeptune.train.method import Method, MethodSettings, Stage


class TrainAttentionSettings(MethodSettings):
    scorer: str | None = None
    strength: float = Field(1.0, ge=0, le=1)  # the rest of the loss is weighted evenly
    sharpness: float = Field(1.0, gt=0, le=16)  # the weights are raised to this power


class TrainAttention(Method):
    name = "train-attention"
    Settings = TrainAttentionSettings
    fixed_weights = True
    conflicts = frozenset({"flow"})  # it would undo FLOW's weight for each row
    shardable = True
    sweep = ({"sharpness": 1.0}, {"sharpness": 2.0})
    zero_strength = {"strength": 0.0}

    @cached_property
    def _scorer(self) -> Scorer:
        if not self.settings.scorer:
            raise InputError(
                "train-attention needs --scorer DIR. Make a scorer with `keeptune facts meta-train`."
            )
        return Scorer(self.settings.scorer)

    def fingerprints(self) -> dict[str, str]:
        return {"scorer": self._scorer.digest}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        if not (stage.language and isinstance(stage.objective, CausalLM)):
            raise InputError("train-attention weighs the tokens of a text, so it suits language models only.")
        self._stage, self._encoder, self._placement = stage, stage.language.encoder, stage.objective.placement
        self._key = [self._scorer.digest, self._placement.precision]
        return model

    def overhead(self) -> float:
        """At most: a text that has been scored is in the cache."""
        return scoring_cost(self._stage) if self.settings.strength else 0.0

    def weigh_targets(self, step: int, model: nn.Module, batch: Batch) -> Tensor:
        if not self.settings.strength:
            return batch.weights
        weighted = by_document(batch, lambda _, ids: self._weigh(*located(ids, self._encoder)))
        return batch.weights.lerp(weighted, self.settings.strength)

    def _weigh(self, text: str, spans: Spans) -> Tensor:
        def score() -> list[float]:
            return carried(*self._scorer.weigh(text, self._placement), spans).tolist()

        weights = torch.tensor(remembered("token-weights", [*self._key, text, spans], score))
        weights = (weights / weights.nan_to_num().max()) ** self.settings.sharpness
        return weights.nan_to_num(float(weights.nanmean().nan_to_num(1.0)))


def by_document(batch: Batch, weigh: Callable[[int, list[int]], Tensor]) -> Tensor:
    """`weigh` takes a row's id and tokens, and gives a weight a token. Every new row then counts the same."""
    weights, new = batch.weights.clone(), batch.row_ids != OLD_ROW
    each = batch.weights[new].sum() / new.sum()
    for row in new.nonzero()[:, 0].tolist():
        ids = batch.tokens_of(row)
        weights[row, : len(ids) - 1] *= weigh(int(batch.row_ids[row]), ids)[1:]
        weights[row] = each * (weights[row] / weights[row].sum().clamp(min=1e-30))
    return weights
