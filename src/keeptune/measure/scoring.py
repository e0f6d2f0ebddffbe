"""Scoring probes with a model, token by token, and pairing the scores of two models."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict

from keeptune import processes
from keeptune.inputs import spans
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.measure.probes import Item, Probe
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective
from keeptune.models.shares import shares
from keeptune.runs.records import INSTRUCTIONS, ItemScore

_ROWS_PER_BATCH = 256


class Score(BaseModel):
    """One item under one model. The lists run over its scored tokens."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    losses: list[float]
    likeliest: list[int]
    chosen: int | None = None  # among its choices, by total log-probability


Scores = dict[str, list[Score]]


def score(
    model: Any,
    objective: TokenObjective,
    probes: Sequence[Probe],
    advance: Callable[[int], None] = lambda _: None,
) -> Scores:
    """Leaves the model's mode and the random state as they were."""
    return {probe.name: _score_probe(model, objective, probe, advance) for probe in probes}


def _score_probe(
    model: Any, objective: TokenObjective, probe: Probe, advance: Callable[[int], None]
) -> list[Score]:
    rows = [sequence for item in probe.items for sequence in item.sequences]
    with evaluating(model):
        scores = iter(_score_rows(model, objective, rows, advance))
    return [_combine(item, [next(scores) for _ in item.sequences]) for item in probe.items]


def _score_rows(
    model: Any, objective: TokenObjective, rows: Sequence[Tokens], advance: Callable[[int], None]
) -> list[Score]:
    scored: dict[int, Score] = {}
    for first in range(0, len(rows), _ROWS_PER_BATCH):
        group = rows[first : first + _ROWS_PER_BATCH]
        for batch, factor in shares(objective, model, collate(group, range(first, first + len(group)))):
            prediction = objective.predict(model, batch)
            if not factor:
                continue
            counts, indices = batch.weights.count_nonzero(1).tolist(), batch.row_ids.tolist()
            by_row = prediction.losses.split(counts), torch.split(prediction.logits.argmax(-1), counts)
            for index, losses, likeliest in zip(indices, *by_row, strict=True):
                scored[index] = Score(losses=losses.tolist(), likeliest=likeliest.tolist())
            advance(factor * sum(len(rows[index]) for index in indices))
    scored = dict(processes.pooled(scored.items()))
    return [scored[index] for index in range(len(rows))]


def _combine(item: Item, scores: list[Score]) -> Score:
    if item.choices:
        chosen = min(range(len(scores)), key=lambda index: sum(scores[index].losses))
        chosen = item.choices.index(item.choices[chosen])  # or rounding would choose between two copies
        return scores[item.gold].model_copy(update={"chosen": chosen})
    return Score(
        losses=[loss for part in scores for loss in part.losses],
        likeliest=[token for part in scores for token in part.likeliest],
    )


def pair(
    probes: Sequence[Probe], before: Scores, after: Scores, encoder: Encoder, text: bool
) -> list[ItemScore]:
    """The records to store. Without `text`, they hold nothing of the user's rows but figures."""
    return [
        _pair(probe, item, old, new, encoder, _shown(probe, text))
        for probe in probes
        for item, old, new in zip(probe.items, before[probe.name], after[probe.name], strict=True)
    ]


def _shown(probe: Probe, text: bool) -> bool:
    return (text and not probe.private) or (probe.builtin and probe.name != INSTRUCTIONS)


def _pair(probe: Probe, item: Item, before: Score, after: Score, encoder: Encoder, text: bool) -> ItemScore:
    targets = [token for part in item.parts for token in targets_of(part)]
    fields: dict[str, Any] = {}
    for when, scores in ("before", before), ("after", after):
        top = [guess == target for guess, target in zip(scores.likeliest, targets, strict=True)]
        fields |= {f"loss_{when}": scores.losses, f"top_{when}": top}
        if not item.has_answer:
            continue
        if scores.chosen is not None:
            right, answer = scores.chosen == item.gold, targets_of(item.choices[scores.chosen])
        else:
            # A right answer stays right if the model would go on talking, so end tokens don't count.
            wrong = [
                index
                for index, token in enumerate(targets)
                if not top[index] and token not in encoder.control
            ]
            right, answer = not wrong, scores.likeliest[: wrong[0] + 1] if wrong else targets
        fields[f"right_{when}"] = right
        if text and encoder.labels:
            fields[f"answer_{when}"] = encoder.labels[answer[0]]
        elif text:
            fields[f"answer_{when}"] = encoder.decode(
                [token for token in answer if token not in encoder.control]
            )
    if text:
        # Later windows repeat a token, and perhaps the start token, before their first target.
        later = [token for part in item.parts[1:] for token in targets_of(part)]
        fields["pieces"] = pieces(item.parts[0].ids + later, encoder)
        fields["scored"] = item.parts[0].trained + [True] * len(later)
    return ItemScore(probe=probe.name, line=item.line, **fields)


def targets_of(tokens: Tokens) -> list[int]:
    return [token for token, trained in zip(tokens.ids, tokens.trained, strict=True) if trained]


def pieces(ids: list[int], encoder: Encoder) -> list[str]:
    """The text of each token, and of a classifier's label."""
    if not encoder.labels:
        return spans.pieces(ids, encoder)
    *text, last = spans.pieces(ids[:-1], encoder)
    return [*text, last + "\n", encoder.labels[ids[-1]]]
