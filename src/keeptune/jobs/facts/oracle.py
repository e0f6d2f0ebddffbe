"""The oracle of LAMA-CKL: train on the answer's tokens alone.

It has to be told each document's answer, so it is a reference for `facts run`, and no method of `tune`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from keeptune.inputs.batch import Batch
from keeptune.inputs.facts import Fact
from keeptune.inputs.spans import located
from keeptune.methods.train_attention import by_document
from keeptune.train.method import Method, Stage


class Oracle(Method):
    name = "oracle"
    fixed_weights = True
    conflicts = frozenset({"flow", "train-attention"})
    facts: Sequence[Fact] = ()  # by row id

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        assert stage.language
        self._encoder = stage.language.encoder
        return model

    def weigh_targets(self, step: int, model: nn.Module, batch: Batch) -> Tensor:
        return by_document(batch, self._weigh)

    def _weigh(self, row: int, ids: list[int]) -> Tensor:
        text, spans = located(ids, self._encoder)
        first, last = self.facts[row].span_in(text) or (0, 0)
        return torch.tensor([float(start < last and end > first) for start, end in spans])
