"""From the trackers of a ranking to its result and its table."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from keeptune import progress
from keeptune.jobs.examples.language import Language
from keeptune.jobs.examples.records import Exhibit, Outcome, RankResult
from keeptune.jobs.examples.subject import Subject
from keeptune.jobs.sweep.report import inert
from keeptune.measure.example_scores import Scores
from keeptune.measure.tracker import ForgettingTracker

_EXHIBITS, _POINTS = 24, 2000


def summarise(
    subject: Subject,
    trackers: Sequence[ForgettingTracker],
    runs: list[Outcome],
    guesses: Tensor | None,
    warnings: progress.Warnings,
) -> tuple[RankResult, Scores]:
    by_slot = ForgettingTracker.combine(trackers)
    scores = subject.by_row(by_slot)
    # The area under the margin (Pleiss et al., arXiv 2001.10528): other rows pull against a wrong label.
    scores = scores | {"suspicion": -scores["aum"]}
    events, never = scores["forgetting_events"], scores["never_learned"]
    if never.mean() > 0.5:
        warnings.add("Most rows were never learned, so the ranking says little. Raise --epochs or --lr.")
    random_order = np.random.default_rng(0).permutation(len(subject))

    def gallery(rows: np.ndarray) -> list[Exhibit]:
        return [
            Exhibit.model_validate(
                {
                    name: scores[name][row].item()
                    for name in ("forgetting_events", "never_learned", "confidence")
                }
                | _identity(subject, row, guesses)
                | (subject.exhibit(row) if subject.settings.text else {})
            )
            for row in rows[:_EXHIBITS].tolist()
        ]

    forgotten, suspects = (
        random_order[np.argsort(-one[random_order], kind="stable")] for one in (events, scores["suspicion"])
    )
    result = RankResult(
        kind=subject.kind,
        data=subject.name,
        model=subject.model_name,
        method=subject.settings.method[0],
        epochs=subject.epochs,
        rows=len(subject),
        classes=class_sizes(subject, np.arange(len(subject))),
        runs=runs,
        unforgettable=[
            subject.by_row(ForgettingTracker.combine(trackers[:count]))["unforgettable"].mean()
            for count in range(1, len(trackers) + 1)
        ],
        never_learned=int(never.sum()),
        histogram=np.bincount(events[~never]).tolist(),
        data_map=[
            (
                round(float(scores["variability"][row]), 4),
                round(float(scores["confidence"][row]), 4),
                int(events[row]),
            )
            for row in random_order[:_POINTS]
        ],
        agreement=_agreement([subject.by_row(one.scores())["forgetting_score"] for one in trackers]),
        galleries={
            "unforgettable": gallery(random_order[scores["unforgettable"][random_order]]),
            "most forgotten": gallery(forgotten[events[forgotten] > 0]),
            "likely mislabelled": gallery(suspects[scores["suspicion"][suspects] > 0]),
        },
        tokens=subject.forgotten_tokens(by_slot["forgetting_events"])
        if isinstance(subject, Language) and subject.settings.text
        else [],
        warnings=warnings,
    )
    return result, scores


def class_sizes(subject: Subject, rows: np.ndarray) -> dict[str, int]:
    counts = Counter(subject.targets[rows].tolist()) if subject.classes else Counter()
    return {name: counts[index] for index, name in enumerate(subject.classes)}


def examples_csv(subject: Subject, scores: Scores, guesses: Tensor | None) -> str:
    buffer = io.StringIO()
    writer, columns = csv.writer(buffer, lineterminator="\n"), [column.tolist() for column in scores.values()]
    quoted = subject.kind != "images" and subject.settings.text
    writer.writerow([*_identity(subject, 0, guesses), *scores, *(["text"] if quoted else [])])
    for row in range(len(subject)):
        cells = [*_identity(subject, row, guesses).values(), *(column[row] for column in columns)]
        if quoted:
            cells.append(" ".join(subject.exhibit(row)["text"].split()))
        writer.writerow(map(_cell, cells))
    return buffer.getvalue()


def _identity(subject: Subject, row: int, guesses: Tensor | None) -> dict[str, Any]:
    label, predicted = (
        (None, None)
        if guesses is None
        else (subject.classes[int(one[row])] for one in (subject.targets, guesses))
    )
    return {
        "row": int(subject.positions[row]),
        "place": subject.places[row],
        "label": label,
        "predicted": predicted,
    }


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return inert(value)
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.6g}"
    return int(value) if isinstance(value, bool) else value


def _agreement(scores: Sequence[np.ndarray]) -> list[list[float | None]]:
    return [
        [float(np.corrcoef(one, other)[0, 1]) if one.std() and other.std() else None for other in scores]
        for one in scores
    ]
