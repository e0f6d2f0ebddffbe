"""Rows joined into blocks of one length, and a stage's mixture of such blocks.

A study counts tokens, so it does not train on rows. Blocks overlap by one token, which makes each token of
a data set a target in exactly one block. As in pretraining, a block may span several rows.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Tokens
from keeptune.seeds import keyed_seed


class Blocks:
    """The corpus's `rows` end to end, in that order. What is left after the last whole block is not used."""

    def __init__(self, corpus: Corpus, rows: NDArray[Any], length: int) -> None:
        self._corpus, self._rows, self._length = corpus, rows, length
        self._ends = np.cumsum(corpus.rows["length"][rows])

    def __len__(self) -> int:
        return (int(self._ends[-1]) - 1) // (self._length - 1) if len(self._ends) else 0

    def __getitem__(self, index: int) -> Tokens:
        if not 0 <= index < len(self):
            raise IndexError(index)
        position = index * (self._length - 1)
        place = int(np.searchsorted(self._ends, position, side="right"))
        offset = position - (int(self._ends[place - 1]) if place else 0)
        ids: list[int] = []
        trained: list[bool] = []
        while len(ids) < self._length:
            part = self._corpus.tokens(int(self._rows[place]), offset, offset + self._length - len(ids))
            ids, trained, place, offset = ids + part.ids, trained + part.trained, place + 1, 0
        # A model with a start token has never read text without one. It takes the place that is no target.
        return Tokens([*(self._corpus.encoder.prefix or ids[:1]), *ids[1:]], [False, *trained[1:]])


@dataclass(frozen=True)
class Draw:
    """`count` blocks an epoch from those of a data set in [first, last).

    Each epoch goes on where the one before ended, and starts over when the range runs out.
    """

    name: str
    first: int
    last: int
    count: int


class Mixture:
    """The batch of any step. An epoch holds each draw's blocks, shuffled together."""

    def __init__(self, draws: Sequence[Draw], blocks: dict[str, Blocks], batch_size: int, seed: int) -> None:
        self._draws, self._blocks, self._batch_size, self._seed = draws, blocks, batch_size, seed
        self._starts = np.cumsum([0, *(draw.count for draw in draws)])
        self.steps_per_epoch = -(-int(self._starts[-1]) // batch_size)
        self._order = lru_cache(maxsize=1)(self._shuffle)

    def _shuffle(self, epoch: int) -> NDArray[Any]:
        return np.random.default_rng(keyed_seed(self._seed, "order", epoch)).permutation(self._starts[-1])

    def _owners(self, places: NDArray[Any]) -> NDArray[Any]:
        return np.searchsorted(self._starts, places, side="right") - 1

    def __call__(self, step: int) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        places = self._order(epoch)[position * self._batch_size : (position + 1) * self._batch_size]
        examples, ids = [], []
        for place, owner in zip(places.tolist(), self._owners(places).tolist(), strict=True):
            draw = self._draws[owner]
            nth = epoch * draw.count + place - int(self._starts[owner])
            block = draw.first + nth % (draw.last - draw.first)
            examples.append(self._blocks[draw.name][block])
            ids.append(block * len(self._draws) + owner)
        return collate(examples, ids)

    def blocks_within(self, steps: int) -> Counter[str]:
        """How many of each data set's blocks the first `steps` steps hold."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        begun = self._owners(self._order(epochs)[: rest * self._batch_size])
        counts = Counter[str]()
        for owner, draw in enumerate(self._draws):
            counts[draw.name] += epochs * draw.count + int((begun == owner).sum())
        return counts
