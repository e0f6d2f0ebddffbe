"""A corpus cut to a maximum length, the weights of its files, and the order in which training sees it."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.corpus import Corpus, disk_array
from keeptune.inputs.encode import Tokens, window_bounds, window_stride
from keeptune.inputs.rows import Skipped
from keeptune.seeds import keyed_seed


class Examples:
    """A document gives as many windows as it needs. Any other row gives one example, cut at the end.

    Rows whose `column` holds one of the `excluded` digests give none. A `window` may be shorter than
    `max_length`. `context` is the most that the model reads.
    """

    def __init__(
        self,
        corpus: Corpus,
        max_length: int,
        excluded: frozenset[int] = frozenset(),
        column: str = "group",
        window: int | None = None,
        context: int = sys.maxsize,
    ) -> None:
        self.corpus = corpus
        self.max_length, self.window, self._context = max_length, window or max_length, context
        self._prefix = corpus.encoder.prefix
        self._ends = disk_array(len(corpus), np.int64)  # examples up to and including each row
        self.rows = self.tokens = self.windowed = self._count = 0
        unwanted = np.fromiter(excluded, np.uint64, len(excluded))
        for first, rows in corpus.chunks():
            counts = np.where(np.isin(rows[column], unwanted), 0, self._examples_per_row(rows))
            self._ends[first : first + len(rows)] = self._count + np.cumsum(counts)
            self._count += int(counts.sum())
            self.rows += int((counts > 0).sum())
            self.windowed += int((counts > 1).sum())
            room = counts * np.where(rows["document"], self.window, max_length)
            self.tokens += int(np.minimum(rows["length"], room).sum())

    def _examples_per_row(self, rows: NDArray[Any]) -> NDArray[Any]:
        stride = window_stride(self.window, self._prefix)
        window_counts = np.maximum(1, -((len(self._prefix) + 1 - rows["length"]) // stride))
        return np.where(rows["document"], window_counts, rows["first_target"] < self.max_length)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[int, Tokens]:
        """The example's row in the corpus, and its tokens."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        row = int(np.searchsorted(self._ends, index, side="right"))
        window = index - (int(self._ends[row - 1]) if row else 0)
        length = self.window if self.corpus.rows[row]["document"] else self.max_length
        tokens = self.corpus.tokens(row, *window_bounds(window, length, self._prefix))
        return row, tokens.cut(0, len(tokens), self._prefix if window else None)

    def row_chunks(self) -> Iterator[NDArray[Any]]:
        """The indices of the corpus's rows that give an example, in parts."""
        for first, rows in self.corpus.chunks():
            counts = np.diff(
                self._ends[first : first + len(rows)], prepend=self._ends[first - 1] if first else 0
            )
            yield first + np.flatnonzero(counts)

    def first_of_file(self, file: int) -> int:
        """The index of the first example from this file of the corpus, or from a later one."""
        row = bisect_left(self.corpus.rows["file"], file)
        return int(self._ends[row - 1]) if row else 0

    def skipped(self) -> Iterator[Skipped]:
        """Rows that could not be read, then those whose answer starts beyond the maximum length."""
        yield from self.corpus.skipped()
        for row in self._cut_rows(nothing_left=True):
            reason = f"its prompt takes {row['first_target']} tokens, leaving no room for the answer"
            if row["rejected"]:
                reason = f"it is longer than {self.max_length} tokens, and a pair is never cut"
            yield self._fault(row, reason)

    def truncated(self) -> Iterator[Skipped]:
        for row in self._cut_rows(nothing_left=False):
            yield self._fault(row, f"its answer is cut short at {self.max_length} tokens")
        for _, rows in self.corpus.chunks() if self.corpus.encoder.labels else ():
            for row in rows[rows["length"] == self.max_length]:
                reason = f"its text fills --max-length {self.max_length}, and whatever follows is not read"
                yield Skipped(self.corpus.files[row["file"]], int(row["line"]), reason)

    def _cut_rows(self, nothing_left: bool) -> Iterator[Any]:
        for _, rows in self.corpus.chunks():
            cut = ~rows["document"] & (rows["last_target"] >= self.max_length)
            yield from rows[cut & ((rows["first_target"] >= self.max_length) == nothing_left)]

    def _fault(self, row: Any, reason: str) -> Skipped:
        cure = f"the whole row needs --max-length {(needed := row['last_target'] + 1)}"
        if needed > self._context:
            cure = f"the model reads {self._context} of its {needed} tokens at most, so split or shorten it"
        return Skipped(self.corpus.files[row["file"]], int(row["line"]), f"{reason}; {cure}")


class Batches:
    """Gives the batch of any step directly, which is how a run resumes. Each epoch is reshuffled."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seed = seed
        self.steps_per_epoch = -(-len(examples) // batch_size)
        self._order = lru_cache(maxsize=1)(self._shuffle)

    def _shuffle(self, epoch: int) -> NDArray[Any]:
        order = disk_array(len(self._examples), np.int64)
        order[1:] = 1
        np.cumsum(order, out=order)
        np.random.default_rng(keyed_seed(self._seed, "order", epoch)).shuffle(order)
        return order

    def __call__(self, step: int) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        indices = self._order(epoch)[position * self._batch_size : (position + 1) * self._batch_size]
        rows, tokens = zip(*(self._examples[int(index)] for index in indices), strict=True)
        if not (corpus := self._examples.corpus).pairs:
            return collate(tokens, rows)
        rejected = (corpus.rejected(row).cut(0, self._examples.max_length) for row in rows)
        return collate([*chain(*zip(tokens, rejected, strict=True))], np.repeat(rows, 2).tolist())


def shuffled(count: int, size: int, seed: int) -> tuple[int, Callable[[int], list[int]]]:
    """The number of steps in an epoch, and a function from a step to its rows. Batches are of even size."""
    steps = -(-count // size)

    @lru_cache(maxsize=1)
    def epoch(number: int) -> list[np.ndarray]:
        order = np.random.default_rng(keyed_seed(seed, "order", number)).permutation(count)
        return np.array_split(order, steps)

    return steps, lambda step: epoch(step // steps)[step % steps].tolist()


class Weighted(Examples):
    """Every example once, and then the repeats. `repeats` is by file, and defaults to 1.

    With 2.5, every second example occurs three times, and the others twice.
    """

    def __init__(
        self,
        corpus: Corpus,
        max_length: int,
        repeats: Mapping[str, float],
        excluded: frozenset[int] = frozenset(),
        **lengths: Any,
    ) -> None:
        # For each run of files with one weight: its first example, its examples, and its repeats.
        self._spans: list[tuple[int, int, int]] = []
        self._extra = 0
        super().__init__(corpus, max_length, excluded, **lengths)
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
