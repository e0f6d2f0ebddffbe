"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290).

    margin = log p(chosen) - log p(rejected), each summed over the answer's tokens
    a pair's loss = -log σ(beta · (margin - the starting model's margin))
                    + sft_weight · the mean loss of the chosen answer's tokens

In a batch, a pair is two neighbouring rows with one row id, the chosen answer first.
"""

from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from keeptune import processes
from keeptune.inputs.batch import Batch, sent
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM, GroupObjective, local_micro_batches


@dataclass(frozen=True)
class DPO(GroupObjective, CausalLM):
    # An objective's repr keys what is cached of the starting model, and these change none of that.
    beta: float = field(default=0.1, repr=False)
    sft_weight: float = field(default=0.0, repr=False)
    reference: dict[int, float] = field(default_factory=dict, repr=False, compare=False)  # margins, by row id

    def supervised(self) -> CausalLM:
        """The ordinary objective, with the same fast paths."""
        return CausalLM(**{one.name: getattr(self, one.name) for one in fields(CausalLM)})

    def task_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        chosen, rejected = self._answer_losses(model, batch)
        pairs = batch.on_host.row_ids[::2].tolist()
        before = sent(torch.tensor([self.reference[row] for row in pairs]), chosen.device)
        losses = -functional.logsigmoid(self.beta * (rejected - chosen - before))
        return (losses + self.sft_weight * chosen / batch.weights[::2].sum(1)).sum()

    def denominator(self, batch: Batch) -> float:
        return len(batch) / 2  # a weighted file can put a pair, and so its id, in a batch twice

    def margins(self, model: Any, batch: Batch) -> Tensor:
        """[pairs], without gradients. Every process must ask for them."""
        found: dict[int, float] = {}
        with evaluating(model):
            for part, factor in local_micro_batches(self, model, batch):
                chosen, rejected = self._answer_losses(model, part)
                if factor:
                    found |= zip(part.row_ids[::2].tolist(), (rejected - chosen).tolist(), strict=True)
        found = dict(processes.pooled(found.items()))
        return torch.tensor([found[row] for row in batch.row_ids[::2].tolist()])

    def _answer_losses(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Minus the log-probabilities of the chosen answers [pairs], and of the rejected ones."""
        losses = self.predict(model, batch).losses
        places = tuple(sent(batch.on_host.weights.nonzero().T, losses.device))
        by_row = torch.zeros_like(batch.weights).index_put(places, losses).sum(1)
        return by_row[::2], by_row[1::2]


def chosen_rows(pairs: Batch) -> Batch:
    return pairs.select(list(range(0, len(pairs), 2)))
