"""RHO-1: train only on the tokens whose loss most exceeds a reference model's.

    loss = mean over the top `keep` of each row's tokens, ranked by (model's loss - reference's loss)

From Lin et al. (arXiv 2404.07965), whose reference is a model trained on clean text of the new domain:
give one as `reference`. Departures:

- Without one, the reference is the starting model, so the tokens kept are those that have gained least
  so far. Train-Attention's baseline has the same reference, but ranks by the gain in probability.
- Tokens are ranked within their row, so that the choice does not depend on the rest of the batch.
- Tokens that tie with the last one kept are kept too. Against the starting model, all tie at first.
"""

from functools import cached_property

import torch
from pydantic import Field
from torch import Tensor, nn

from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.methods.weighting import scoring_cost, target_losses
from keeptune.models.objectives import CausalLM
from keeptune.models.source import ModelSource
from keeptune.train.method import Method, MethodSettings, Stage


class Rho1Settings(MethodSettings):
    keep: float = Field(0.6, gt=0, le=1)  # the share of each row's targets
    reference: str | None = None  # a model with the same vocabulary, in place of the starting one


class Rho1(Method):
    name = "rho-1"
    Settings = Rho1Settings
    needs_reference = True
    shardable = True
    sweep = ({"keep": 0.6}, {"keep": 0.8}, {"keep": 0.4})
    zero_strength = {"keep": 1.0}

    @cached_property
    def _source(self) -> ModelSource:
        try:
            source = ModelSource(self.settings.reference)
            _ = source.tokenizer
        except InputError as error:
            raise InputError(f"rho-1's reference cannot be opened. {error}") from error
        return source

    def fingerprints(self) -> dict[str, str]:
        return {"reference of rho-1": self._source.digest} if self.settings.reference else {}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.reference
        if not (stage.language and isinstance(stage.objective, CausalLM)):
            raise InputError("rho-1 ranks the tokens of a row, so it suits language models only. Use flow.")
        self._stage = stage
        self._reference, self._reference_objective = stage.reference, stage.objective
        self._identity: dict[str, Tensor] = {}
        if self.settings.reference:
            source = self._source
            _require_fit(source, stage)
            placement = stage.objective.placement
            self._reference = source.load(placement, merge=True)
            # The fast paths that suit one model need not suit another.
            plain = CausalLM(placement, stage.objective.micro_batch_tokens)
            self._reference_objective = plain.fitted(self._reference)
            self._identity = {"reference": torch.tensor(list(source.digest.encode()), dtype=torch.uint8)}
        self._relative_size = _size(self._reference) / _size(stage.reference)
        return model

    def overhead(self) -> float:
        return (1 + self._relative_size) * scoring_cost(self._stage) if self.settings.keep < 1 else 0.0

    def weigh_targets(self, step: int, model: nn.Module, batch: Batch) -> Tensor:
        if self.settings.keep == 1:
            return batch.weights
        own = target_losses(model, self._stage.objective, batch)
        excess = own - target_losses(self._reference, self._reference_objective, batch)
        return batch.weights * top_of_each_row(excess, batch.weights != 0, self.settings.keep)

    def state(self) -> dict[str, Tensor]:
        return self._identity

    def load_state(self, state: dict[str, Tensor]) -> None:
        if self._identity and not torch.equal(state["reference"], self._identity["reference"]):
            raise InputError(
                f"rho-1's reference {self.settings.reference} has changed since this run began. "
                "Put the earlier model back, or use another --out."
            )


def top_of_each_row(scores: Tensor, eligible: Tensor, share: float) -> Tensor:
    """A mask shaped like both: the best `share` of each row's eligible places, rounded up, and any ties."""
    scores = scores.masked_fill(~eligible, -torch.inf)
    # 0.6 * 25 comes to a little more than 15 in floating point.
    counts = (share * (1 - 1e-6) * eligible.sum(1, keepdim=True)).ceil().long().clamp(min=1)
    lowest = scores.sort(1, descending=True).values.gather(1, counts - 1)
    # A broken model's NaNs are kept, for the loop to report.
    return eligible & ~(scores < lowest)


def _require_fit(source: ModelSource, stage: Stage) -> None:
    assert stage.language
    name = source.name
    if source.tokenizer.get_vocab() != stage.language.encoder.tokenizer.get_vocab():
        raise InputError(
            f"rho-1's reference {name} has another vocabulary, so its losses cannot be compared token by "
            "token. Give a model with the same tokenizer."
        )
    if source.context_length < stage.language.max_length:
        raise InputError(
            f"rho-1's reference {name} reads at most {source.context_length} tokens. Lower --max-length."
        )


def _size(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
