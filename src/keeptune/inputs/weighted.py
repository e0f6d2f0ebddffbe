"""Examples of which an epoch holds some more than once, as the weights of their files say."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np

from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Tokens
from keeptune.inputs.examples import Examples


class Weighted(Examples):
    """Every example once, and then the repeats. `repeats` is by file, and is 1 for a file that it lacks.

    With 2.5, every second example is there three times, and the others twice.
    """

    def __init__(
        self,
        corpus: Corpus,
        max_length: int,
        repeats: Mapping[str, float],
        excluded: frozenset[int] = frozenset(),
    ) -> None:
        # The first example, how many there are, and their repeats.
        self._spans: list[tuple[int, int, int]] = []
        self._extra = 0
        super().__init__(corpus, max_length, excluded)
        self._once = len(self)
        by_file = [repeats.get(file, 1.0) for file in corpus.files]
        if max(by_file, default=1) == 1:
            return
        first = files = 0
        for times, alike in groupby(by_file):
            files += len(list(alike))
            end = self.first_of_file(files)
            self._spans.append((first, end - first, round((end - first) * (times - 1))))
            first = end
        self._extra = sum(extra for _, _, extra in self._spans)
        read = sum(rows["length"] @ np.array(by_file)[rows["file"]] for _, rows in corpus.chunks())
        self.tokens = round(self.tokens * read / corpus.total_tokens)

    def __len__(self) -> int:
        return super().__len__() + self._extra

    def __getitem__(self, index: int) -> tuple[int, Tokens]:
        place = index - self._once
        for first, count, extra in self._spans if place >= 0 else ():
            if place < extra:
                return super().__getitem__(first + place * count // extra)
            place -= extra
        return super().__getitem__(index)
