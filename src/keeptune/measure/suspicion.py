"""Evidence that a training row is wrong, from its losses in training and from the rows that resemble it.

Few runs see a row often enough for its forgetting events to rank it. So its loss is set against that of the
rows trained at the same time, which says something from the first presentation on.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.ndimage import median_filter
from scipy.special import expit

from keeptune.measure.tracker import ForgettingTracker

Array = NDArray[Any]

_WINDOW = 33  # presentations, whose median is the usual loss at that time
_SMALL_LOSS = 2.0  # nats; added to both sides of a ratio, so that 0.1 against 0.01 counts for little
_SMALL_COSINE = 0.05
_FEWEST_IN_A_CLASS = 3
_GOOD_AGREEMENT = 0.75  # the share of rows that are nearest to their own label
# The evidence at which suspicion is one half: for labels, and the least for other answers.
_LABEL_LIMIT, _LEAST_LIMIT, _DEVIATIONS = 0.7, 0.1, 3
_LOST = 0.25  # the probability below which an answer that once had over a half counts as forgotten
_CELLS_AT_ONCE = 1 << 22


def loss_evidence(rows: Array, losses: Array) -> Array:
    """For each row, a weighted mean of log(its loss / the usual loss). Both are [presentations], in order."""
    usual = median_filter(losses, min(_WINDOW, len(losses)), mode="mirror") + _SMALL_LOSS
    # While all losses are high, the model cannot tell right from wrong. The 1 pulls such rows towards zero.
    weights = _SMALL_LOSS / usual
    return np.bincount(rows, weights * np.log((losses + _SMALL_LOSS) / usual)) / (
        np.bincount(rows, weights) + 1
    )


def forgetting(rows: Array, losses: Array) -> tuple[Array, Array]:
    """Each row's forgetting events, and whether it ended forgotten. `losses` are of whole answers."""
    # Two classes, the answer and all others: the tracker takes it as right when it has over a half.
    right = torch.from_numpy(-losses).exp()
    tracker = ForgettingTracker(int(rows.max()) + 1)
    tracker.update(rows, torch.stack([right, 1 - right], 1), torch.zeros(len(rows), dtype=torch.long))
    scores = tracker.scores()
    events = scores["forgetting_events"]
    return events, (events > 0) & (scores["margin"] < 2 * _LOST - 1)


def prompt_vectors(prompts: Iterable[list[int]]) -> Any:
    """A sparse [prompts, vocabulary] of unit rows, with the inverse document frequency of each token."""
    tokens = [np.fromiter(set(prompt), np.int32) for prompt in prompts]
    columns, ends = np.concatenate(tokens), np.cumsum([0, *map(len, tokens)])
    weights = np.log(len(tokens) / np.bincount(columns)[columns])
    vectors = sparse.csr_array((weights, columns, ends), (len(tokens), columns.max(initial=0) + 1))
    vectors.eliminate_zeros()
    return vectors.multiply(1 / _norms(vectors)[:, None]).tocsr()


def prompt_evidence(vectors: Any, labels: Array) -> Array:
    """log(cosine to the nearest other label's centroid / cosine to the rest of the row's own label)."""
    sizes = np.bincount(labels)
    sums = sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels))))) @ vectors
    norms, selves, evidence = _norms(sums), _norms(vectors) ** 2, np.zeros(len(labels))
    for part, products in _products(vectors, sums):  # [rows, labels]
        own = np.arange(len(products)), labels[part]
        rest = np.sqrt(np.maximum(norms[labels[part]] ** 2 - 2 * products[own] + selves[part], 1e-9))
        to_own = np.maximum(products[own] - selves[part], 0) / rest
        products[own] = 0
        evidence[part] = np.log(((products / norms).max(1) + _SMALL_COSINE) / (to_own + _SMALL_COSINE))
    judged = sizes[labels] >= _FEWEST_IN_A_CLASS
    # Where words say little about the labels, this would accuse many rows that are right.
    agreement = (evidence[judged] < 0).mean()
    return evidence * judged * min(1, agreement / _GOOD_AGREEMENT) ** 2


def nearest_with_another_label(vectors: Any, labels: Array, rows: Array) -> Iterator[tuple[int, float]]:
    """For each of `rows`: that row, and its cosine."""
    for part, cosines in _products(vectors[rows], vectors):
        cosines[labels[rows[part], None] == labels] = 0
        yield from zip(cosines.argmax(1).tolist(), cosines.max(1).tolist(), strict=True)


def suspicion(evidence: Array, labelled: bool) -> Array:
    """From 0 to 1, and above a half for a row to look at. It is no probability."""
    deviation = 1.4826 * np.median(np.abs(evidence - np.median(evidence)))  # robust to the wrong rows
    limit = _LABEL_LIMIT if labelled else max(_LEAST_LIMIT, _DEVIATIONS * deviation)
    return expit(2 * (evidence / limit - 1))


def _norms(vectors: Any) -> Array:
    return np.sqrt(vectors.multiply(vectors).sum(1)) + 1e-12


def _products(left: Any, right: Any) -> Iterator[tuple[slice, Array]]:
    size, transposed = max(1, _CELLS_AT_ONCE // right.shape[0]), right.T.tocsr()
    for first in range(0, left.shape[0], size):
        yield slice(first, first + size), (left[first : first + size] @ transposed).toarray()
