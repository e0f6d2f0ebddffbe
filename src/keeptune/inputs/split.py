"""Choosing the rows that training never sees, so that learning can be measured on them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from keeptune.inputs.corpus import Corpus

_SHARE = 0.1
_FEWEST_ROWS_TO_SPLIT = 5
_MOST_GROUPS = 4096
# Enough for an interval even where a few long rows would fill the probe.
_ROWS_WANTED = 32


@dataclass(frozen=True)
class HeldOut:
    groups: frozenset[int] = frozenset()  # none of their rows is trained on
    rows: tuple[int, ...] = ()  # to measure: those among them that equal no training row


def hold_out(corpus: Corpus, max_length: int, probe_tokens: int) -> HeldOut:
    """Take whole groups until the probe is full or a tenth of the rows is gone.

    A row in no group forms one with its duplicates. Groups are taken in the order of their
    digests, which is random, and the same for every seed and order of rows.
    """
    if len(corpus) < _FEWEST_ROWS_TO_SPLIT:
        return HeldOut()
    candidates = np.zeros(0, np.uint64)
    for _, rows in corpus.chunks():
        candidates = np.union1d(candidates, rows["group"][rows["first_target"] < max_length])[:_MOST_GROUPS]
    if len(candidates) < 2:
        return HeldOut()

    sizes: Counter[int] = Counter()
    tokens: Counter[int] = Counter()
    for _, rows in corpus.chunks():
        for row in rows[np.isin(rows["group"], candidates)]:
            sizes[int(row["group"])] += 1
            tokens[int(row["group"])] += min(int(row["length"]), max_length)

    chosen: list[int] = []
    taken_rows = taken_tokens = 0
    for group in candidates.tolist():
        if taken_tokens >= probe_tokens and taken_rows >= _ROWS_WANTED:
            break
        if taken_rows + sizes[group] <= _SHARE * len(corpus):
            chosen.append(group)
            taken_rows, taken_tokens = taken_rows + sizes[group], taken_tokens + tokens[group]
    chosen = chosen or [min(sizes, key=sizes.__getitem__)]
    return HeldOut(frozenset(chosen), _unseen_rows(corpus, np.array(chosen, np.uint64), max_length))


def _unseen_rows(corpus: Corpus, groups: np.ndarray, max_length: int) -> tuple[int, ...]:
    by_digest: dict[int, int] = {}
    for first, rows in corpus.chunks():
        for index in np.flatnonzero(np.isin(rows["group"], groups) & (rows["first_target"] < max_length)):
            by_digest.setdefault(int(rows["digest"][index]), first + int(index))
    # The same text can stand in two groups, one of them trained on.
    digests = np.fromiter(by_digest, np.uint64, len(by_digest))
    for _, rows in corpus.chunks():
        for digest in np.intersect1d(digests, rows["digest"][~np.isin(rows["group"], groups)]).tolist():
            by_digest.pop(digest, None)
    return tuple(by_digest[digest] for digest in sorted(by_digest))
