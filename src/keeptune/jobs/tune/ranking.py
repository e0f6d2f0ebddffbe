"""Ranking a run's training rows by suspicion: `rows.csv`, and the few rows that its report shows."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path

import numpy as np

from keeptune import processes
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.examples import Examples
from keeptune.inputs.similarity import exchange
from keeptune.measure import suspicion
from keeptune.measure.answers import after_reasoning
from keeptune.measure.suspicion import Array
from keeptune.measure.task_score import choose_metric
from keeptune.reporting.formats import clipped
from keeptune.reporting.report import inert
from keeptune.runs.atomic import replacing
from keeptune.runs.paths import Paths
from keeptune.runs.records import Reason, RowsToLookAt, Suspect, TrainingRow

_COLUMNS = (
    "line",
    "suspicion",
    "reason",
    "file",
    "presentations",
    "loss",
    "forgetting_events",
    "conflict_line",
    "conflict_file",
)
_SAMPLED, _COMPARED, _SHOWN = 200, 500, 10  # rows
_ROWS_A_LABEL = 4  # on average, for answers to be compared as labels
_ALIKE = 0.8  # cosine
_DOUBTED = 0.25  # suspicion
_TOKENS_QUOTED, _CHARACTERS = 100, 400


@dataclass(frozen=True)
class _Ranking:
    """Of the rows that were read, which are known here by their place in `rows`."""

    rows: Array  # in the corpus
    order: Array  # the most suspect first
    suspicion: Array
    presentations: Array
    loss: Array  # a token, at the last presentation
    events: Array
    reasons: dict[int, Reason]
    conflicts: dict[int, int]  # a row with a like prompt and another answer


@processes.on_first
def rank_rows(examples: Examples, table: Array, path: Path, paths: Paths, text: bool) -> RowsToLookAt | None:
    """Write every training row to `path`. `table` is from `RowLosses`; if it is empty, nothing is ranked."""
    if not len(table):
        return None
    corpus = examples.corpus
    ranking, files = _rank(corpus, table), paths.shortened(corpus.files)
    _write(path, examples, ranking, [inert(file) for file in files])

    def quoted(place: int) -> TrainingRow:
        row = int(ranking.rows[place])
        file, line = (
            files[corpus.rows["file"][row]] if len(files) > 1 else None,
            int(corpus.rows["line"][row]),
        )
        if not text:
            return TrainingRow(file=file, line=line)
        prompt, answer = _text_of(corpus, row)
        prompt, answer = clipped(prompt, _CHARACTERS, keep_end=True), clipped(answer, _CHARACTERS)
        return TrainingRow(file=file, line=line, prompt=prompt, answer=answer)

    counts, shown = Counter[Reason](), []
    for place in ranking.order.tolist():
        if reason := ranking.reasons.get(place):
            counts[reason] += 1
            if counts[reason] <= _SHOWN:
                other = quoted(ranking.conflicts[place]) if place in ranking.conflicts else None
                shown.append(Suspect(row=quoted(place), reason=reason, conflict=other))
    return RowsToLookAt(ranked=len(ranking.rows), counts=dict(counts), shown=shown)


def _rank(corpus: Corpus, table: Array) -> _Ranking:
    _, presented, losses, targets = table.T
    rows, places = np.unique(presented.astype(int), return_inverse=True)
    last = np.zeros(len(rows), int)  # each row's last presentation
    np.maximum.at(last, places, np.arange(len(places)))
    prompts, answers, exact = _exchanges(corpus, rows)
    labelled = exact and 2 <= len(set(answers.tolist())) <= len(rows) / _ROWS_A_LABEL
    # A label is decided by a token or two, however long it is. Other answers can go wrong at every token.
    evidence = suspicion.loss_evidence(places, losses if labelled else losses / targets)
    conflicts = _same_prompts(prompts, answers) if exact else {}
    if labelled:
        vectors = suspicion.prompt_vectors(_own_prompts(corpus, rows))
        unlike = suspicion.prompt_evidence(vectors, answers)
        # The model reads better than a count of words, so these accuse a row only as far as it doubts it too.
        evidence += np.minimum(unlike, unlike * (1 - np.exp(-losses[last])))
    scores = suspicion.suspicion(evidence, labelled)
    order = np.argsort(-scores, kind="stable")
    if labelled:
        # Prompts may differ by the one word that decides, so likeness alone makes no conflict.
        doubted = order[: min(_COMPARED, int((scores > _DOUBTED).sum()))]
        nearest = zip(
            doubted.tolist(), suspicion.nearest_with_another_label(vectors, answers, doubted), strict=True
        )
        conflicts = {place: other for place, (other, cosine) in nearest if cosine >= _ALIKE} | conflicts

    events, forgotten = suspicion.forgetting(places, losses)
    # A row gets the last of these that applies.
    reasons: dict[int, Reason] = dict.fromkeys(np.flatnonzero(forgotten).tolist(), "forgotten")
    reasons |= dict.fromkeys(conflicts, "conflict")
    reasons |= dict.fromkeys(np.flatnonzero(scores > 0.5).tolist(), "wrong" if exact else "hard")
    return _Ranking(
        rows, order, scores, np.bincount(places), (losses / targets)[last], events, reasons, conflicts
    )


def _split(corpus: Corpus, row: int) -> tuple[list[int], list[int]]:
    """The tokens before a row's last answer, and those of that answer."""
    tokens = corpus.tokens(row, end=int(corpus.rows["last_target"][row]) + 1)
    start = len(tokens) - tokens.trained[::-1].index(False)
    return tokens.ids[:start], tokens.ids[start:]


def _exchanges(corpus: Corpus, rows: Array) -> tuple[Array, Array, bool]:
    """A number for each row's prompt and one for its answer, and whether a prompt has one right answer."""
    # Each document gets numbers of its own, since it has neither.
    prompts, answers = -1 - np.arange(len(rows)), -1 - np.arange(len(rows))
    asked = np.flatnonzero(~corpus.rows["document"][rows])
    if 2 * len(asked) <= len(rows):
        return prompts, answers, False
    for place in asked.tolist():
        prompts[place], answers[place] = (hash(tuple(ids)) for ids in _split(corpus, rows[place]))
    sample = [_text_of(corpus, row)[1] for row in rows[asked[:: -(-len(asked) // _SAMPLED)]].tolist()]
    exact = bool(corpus.encoder.labels) or choose_metric(sample) == "exact"
    return prompts, np.unique(answers, return_inverse=True)[1], exact


def _own_prompts(corpus: Corpus, rows: Array) -> Iterator[list[int]]:
    """Without the opening that they share. A system prompt often holds the very words that decide a label."""
    documents = corpus.rows["document"][rows]
    shared = list(commonprefix([_split(corpus, row)[0] for row in rows[~documents][:_SAMPLED]]))
    for row, document in zip(rows.tolist(), documents.tolist(), strict=True):
        prompt = [] if document else _split(corpus, row)[0]
        yield prompt[len(shared) :] if prompt[: len(shared)] == shared else prompt


def _same_prompts(prompts: Array, answers: Array) -> dict[int, int]:
    """Where rows repeat a prompt and disagree, all but those that outnumber every other answer."""
    _, numbers, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    groups: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place in np.flatnonzero(sizes[numbers] > 1).tolist():
        groups[prompts[place]][answers[place]].append(place)
    conflicts: dict[int, int] = {}
    for first, *others in (sorted(group.values(), key=len, reverse=True) for group in groups.values()):
        conflicts |= {place: first[0] for places in others for place in places}
        if others and len(others[0]) == len(first):
            conflicts |= dict.fromkeys(first, others[0][0])
    return conflicts


def _text_of(corpus: Corpus, row: int) -> tuple[str, str]:
    """The prompt and the answer. A document is all answer."""
    encoder = corpus.encoder
    tokens = corpus.tokens(row, end=_TOKENS_QUOTED if corpus.rows["document"][row] else None)
    if encoder.labels:
        prompt = encoder.tokenizer.decode(tokens.ids[:-1], skip_special_tokens=True)
        answer = encoder.labels[tokens.ids[-1]]
    elif not corpus.rows["document"][row] and (found := exchange(tokens, encoder)):
        prompt, answer = found.prompt, after_reasoning(found.answer)
    else:
        prompt, answer = "", encoder.tokenizer.decode(tokens.ids, skip_special_tokens=True)
    return prompt, answer


def _write(path: Path, examples: Examples, ranking: _Ranking, files: list[str]) -> None:
    """A row at a time, because the data may not fit in memory. Rows that were never read come last."""
    table = examples.corpus.rows
    lines, homes = table["line"][ranking.rows], table["file"][ranking.rows]
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for place in ranking.order.tolist():
            other = ranking.conflicts.get(place)
            named = (
                lines[place],
                f"{ranking.suspicion[place]:.6f}",
                ranking.reasons.get(place),
                files[homes[place]],
            )
            seen = ranking.presentations[place], f"{ranking.loss[place]:.4f}", ranking.events[place]
            conflict = ("", "") if other is None else (lines[other], files[homes[other]])
            writer.writerow([*named, *seen, *conflict])
        for rows in examples.row_chunks():
            unread = table[["line", "file"]][np.setdiff1d(rows, ranking.rows, assume_unique=True)]
            writer.writerows([line, 0, "", files[home], 0, "", 0, "", ""] for line, home in unread.tolist())
