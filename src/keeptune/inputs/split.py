"""Choosing the rows that training never sees, so that learning can be measured on them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from keeptune.inputs.corpus import Corpus
from keeptune.inputs.files import formats

# What limits a split. Each includes those before it, and a run keeps the one that it began with.
Rule = Literal["rows", "tokens", "documents"]

_ROW_SHARE = 0.1
# Rows differ in length, so a fair tenth of them may have somewhat over a tenth of the tokens.
_TOKEN_SHARE = 0.15
_FEWEST_ROWS_TO_SPLIT = 5
_FEWEST_TEXTS_IN_A_FILE = 10
_MOST_GROUPS = 4096
# Enough for an interval even where a few long rows would fill the probe.
_ROWS_WANTED = 32


@dataclass(frozen=True)
class HeldOut:
    groups: frozenset[int] = frozenset()  # none of their rows is trained on
    rows: tuple[int, ...] = ()  # to measure: those among them that equal no training row
    share: float = 0.0  # of the tokens, in all the rows of the groups


def hold_out(corpus: Corpus, max_length: int, probe_tokens: int, rule: Rule = "tokens") -> HeldOut:
    """Take whole groups until the probe is full, or the share of the rows or of the tokens is gone.

    A row in no group forms one with its duplicates. Groups are taken in the order of their
    digests, which is random, and the same for every seed and order of rows.
    """
    if len(corpus) < _FEWEST_ROWS_TO_SPLIT:
        return HeldOut()
    whole = _files_taught_whole(corpus) if rule == "documents" else np.zeros(len(corpus.files), bool)
    candidates, total = np.zeros(0, np.uint64), 0
    for _, rows in corpus.chunks():
        free = (rows["first_target"] < max_length) & ~_must_be_taught(rows, whole)
        candidates = np.union1d(candidates, rows["group"][free])[:_MOST_GROUPS]
        total += int(_trained_tokens(rows, max_length).sum())
    if len(candidates) < 2:
        return HeldOut()

    sizes, measured, lost = Counter[int](), Counter[int](), Counter[int]()
    named, barred = set[int](), set[int]()
    for _, rows in corpus.chunks():
        among = rows[np.isin(rows["group"], candidates)]
        named.update(among["group"][among["group"] != among["digest"]].tolist())
        barred.update(among["group"][_must_be_taught(among, whole)].tolist())
        for row, tokens in zip(among, _trained_tokens(among, max_length).tolist(), strict=True):
            sizes[int(row["group"])] += 1
            measured[int(row["group"])] += min(int(row["length"]), max_length)
            lost[int(row["group"])] += tokens

    most_lost = total if rule == "rows" else _TOKEN_SHARE * total
    chosen: list[int] = []
    taken_rows = taken_measured = taken_lost = 0
    for group in (group for group in candidates.tolist() if group not in barred):
        if taken_measured >= probe_tokens and taken_rows >= _ROWS_WANTED:
            break
        if taken_rows + sizes[group] <= _ROW_SHARE * len(corpus) and taken_lost + lost[group] <= most_lost:
            chosen.append(group)
            taken_rows, taken_lost = taken_rows + sizes[group], taken_lost + lost[group]
            taken_measured += measured[group]
    if not chosen:
        # With --group-by the user asks for a group to be held out, however large they all are.
        small = [group for group in sizes if lost[group] <= most_lost and group not in barred]
        if not (small or named):
            return HeldOut()
        chosen = [min(small, key=sizes.__getitem__) if small else min(sorted(named), key=lost.__getitem__)]
    unseen = _unseen_rows(corpus, np.array(chosen, np.uint64), max_length)
    return HeldOut(frozenset(chosen), unseen, sum(lost[group] for group in chosen) / total)


def taught_documents(corpus: Corpus) -> list[int]:
    """A fair sample of the rows that the rule "documents" never holds out."""
    whole, by_digest = _files_taught_whole(corpus), dict[int, int]()
    for first, rows in corpus.chunks():
        places = np.flatnonzero(_must_be_taught(rows, whole))
        by_digest |= zip(rows["digest"][places].tolist(), (first + places).tolist(), strict=True)
        by_digest = dict(sorted(by_digest.items())[:_MOST_GROUPS])
    return list(by_digest.values())


def _files_taught_whole(corpus: Corpus) -> NDArray[Any]:
    """What a document says is in no other row. Only a long text, or many in one file, can spare some."""
    counts = np.zeros(len(corpus.files), np.int64)
    for _, rows in corpus.chunks():
        counts += np.bincount(rows["file"], minlength=len(counts))
    kinds = formats.DOCUMENTS | formats.SOURCE
    documents = np.array([formats.extension(Path(file)) in kinds for file in corpus.files], bool)
    return documents | (counts < _FEWEST_TEXTS_IN_A_FILE)


def _must_be_taught(rows: NDArray[Any], whole: NDArray[Any]) -> NDArray[Any]:
    return rows["document"] & whole[rows["file"]] & (rows["group"] == rows["digest"])


def _trained_tokens(rows: NDArray[Any], max_length: int) -> NDArray[Any]:
    fitting = np.minimum(rows["length"], max_length) * (rows["first_target"] < max_length)
    return np.where(rows["document"], rows["length"], fitting)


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
