"""Scoring probes token by token, and pairing the scores of two models, even if their tokenizers differ."""

import unicodedata
import zlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from keeptune import processes
from keeptune.inputs import spans
from keeptune.inputs.batch import collate
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, Tokens, windows
from keeptune.inputs.rows import Conversation, Labelled, Preference
from keeptune.measure.probes import Item, Probe, last_tokens
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective, local_micro_batches
from keeptune.runs.records import INSTRUCTIONS, ItemScore

_ROWS_PER_BATCH = 256


class Score(BaseModel):
    """One item under one model. The lists run over its scored tokens."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    losses: list[float]
    likeliest: list[int]
    chosen: int | None = None  # among its choices, by total log-probability
    margin: float | None = None  # of a pair: the chosen answer's log-probability less the rejected one's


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
        for batch, factor in local_micro_batches(
            objective, model, collate(group, range(first, first + len(group)))
        ):
            prediction = objective.predict(model, batch)
            if not factor:
                continue
            counts, indices = batch.on_host.weights.count_nonzero(1).tolist(), batch.on_host.row_ids.tolist()
            by_row = [
                torch.split(one.cpu(), counts) for one in (prediction.losses, prediction.logits.argmax(-1))
            ]
            del prediction  # or its logits would lie beside the next ones
            for index, losses, likeliest in zip(indices, *by_row, strict=True):
                scored[index] = Score(losses=losses.tolist(), likeliest=likeliest.tolist())
            advance(factor * sum(len(rows[index]) for index in indices))
    scored = dict(processes.pooled(scored.items()))
    return [scored[index] for index in range(len(rows))]


def _combine(item: Item, scores: list[Score]) -> Score:
    if item.choices:
        chosen = min(range(len(scores)), key=lambda index: sum(scores[index].losses))
        chosen = item.choices.index(item.choices[chosen])  # or rounding would choose between two copies
        margin = sum(scores[1].losses) - sum(scores[0].losses) if item.pair else None
        return scores[item.gold].model_copy(update={"chosen": chosen, "margin": margin})
    return Score(
        losses=[loss for part in scores for loss in part.losses],
        likeliest=[token for part in scores for token in part.likeliest],
    )


def pair(
    probes: Sequence[Probe], before: Scores, after: Scores, encoder: Encoder, text: bool
) -> list[ItemScore]:
    """The records to store. Without `text`, they hold only numbers about the user's rows."""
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
            # A right answer stays right if the model would keep talking, so end tokens do not count.
            wrong = [at for at, token in enumerate(targets) if not top[at] and token not in encoder.control]
            right, answer = not wrong, scores.likeliest[: wrong[0] + 1] if wrong else targets
        fields[f"right_{when}"] = right
        if text and encoder.labels:
            fields[f"answer_{when}"] = encoder.labels[answer[0]]
        elif text:
            words = [token for token in answer if token not in encoder.control]
            fields[f"answer_{when}"] = encoder.decode(words)
    if text:
        # Later windows repeat a token, and perhaps the start token, before their first target.
        later = [token for part in item.parts[1:] for token in targets_of(part)]
        fields["pieces"] = pieces(item.parts[0].ids + later, encoder)
        fields["scored"] = item.parts[0].trained + [True] * len(later)
    if not probe.builtin:
        fields["checksum"] = zlib.crc32(repr([part.ids for part in item.parts]).encode())
    return ItemScore(probe=probe.name, line=item.line, **fields)


def targets_of(tokens: Tokens) -> list[int]:
    return [token for token, trained in zip(tokens.ids, tokens.trained, strict=True) if trained]


def pieces(ids: list[int], encoder: Encoder) -> list[str]:
    """The text of each token, and of a classifier's label."""
    if not encoder.labels:
        return spans.pieces(ids, encoder)
    *text, last = spans.pieces(ids[:-1], encoder)
    return [*text, last + "\n", encoder.labels[ids[-1]]]


class Retokenization:
    """The probes as a model's own tokenizer and chat template encode them.

    `aligned` spreads that model's losses over the base's tokens of the same text, so that the two still pair.
    """

    def __init__(self, probes: Sequence[Probe], base: Encoder, own: Encoder, context_length: int) -> None:
        self.encoder, self._base, self._context_length = own, base, context_length
        self.garbled = 0  # texts that its tokenizer does not decode back as they were
        self.refused = 0  # rows that it cannot encode at all
        self._originals = probes
        self.probes = [replace(probe, items=[*map(self._item, probe.items)]) for probe in probes]

    def aligned(self, scores: Scores) -> Scores:
        pairs = zip(self._originals, self.probes, strict=True)
        return {old.name: [*map(self._aligned, old.items, new.items, scores[old.name])] for old, new in pairs}

    def _item(self, item: Item) -> Item:
        prefix, room = self.encoder.prefix, self._context_length
        if item.pair and isinstance(item.content, Preference):
            try:
                return Item.of_pair(item.line, *self.encoder.pair(item.content), room)
            except UnusableRow:
                self.refused += 1
                return item
        if item.choices:
            choices = [last_tokens(self._text(choice)[-1], room, prefix) for choice in item.choices]
            return replace(item, parts=[choices[item.gold]], choices=choices)
        if isinstance(item.content, Conversation | Labelled):
            try:
                parts = [self._conversation(item.content, item.parts[0])]
            except UnusableRow:
                self.refused += 1
                return item
        elif self._base.labels:
            return item
        else:
            parts = [new for part in item.parts for new in self._text(part)]
        fitting = [one for part in parts for one in windows(part, room, prefix) if any(one.trained)]
        self.refused += not fitting
        return replace(item, parts=fitting) if fitting else item

    def _conversation(self, content: Conversation | Labelled, part: Tokens) -> Tokens:
        old, new = self._base.for_training(content), self.encoder.for_training(content)
        if not self._base.labels:
            self._compare(self._base.decode(targets_of(part)))
        if old == new or part == old:
            return part if old == new else new
        # Only some of the answers' tokens are scored, so the same stretches of their text are.
        scored = [mark for mark, target in zip(part.trained, old.trained, strict=False) if target]
        before, after = _edges(targets_of(old), self._base), _edges(targets_of(new), self.encoder)
        places = iter(np.searchsorted(before, (after[:-1] + after[1:]) / 2) - 1)
        trained = [
            target and (place := next(places)) < len(scored) and scored[place] for target in new.trained
        ]
        end = max((index + 1 for index, mark in enumerate(trained) if mark), default=0)
        return Tokens(new.ids[:end], [*map(bool, trained[:end])])

    def _text(self, part: Tokens) -> list[Tokens]:
        base, own = self._base, self.encoder
        start = len(base.prefix) if part.ids[: len(base.prefix)] == base.prefix else 0
        ids, trained = (list(own.prefix), [False] * len(own.prefix)) if start or not base.prefix else ([], [])
        for mark, run in groupby(range(start, len(part)), part.trained.__getitem__):
            places = list(run)
            tokens = part.ids[places[0] : places[-1] + 1]
            context = part.ids[max(start, places[0] - 1) : places[0]]
            tokens = self._compare(base.decode_after(context, tokens)) or tokens
            ids, trained = ids + tokens, trained + [mark] * len(tokens)
        if not (trained[0] and start):
            return [Tokens(ids, [False, *trained[1:]])]
        # With no start token nothing predicts the first, and leaving its loss out would look like a gain.
        return [Tokens([*base.prefix, ids[0]], [False] * start + [True]), Tokens(ids, [False, *trained[1:]])]

    def _compare(self, text: str) -> list[int] | None:
        """The model's own tokens for a text, or None if they are the base's. Counts garbled texts."""
        old, new = self._base.bare(text), self.encoder.bare(text)
        # A tokenizer that drops or flattens characters makes the text easier, so no loss would show it.
        wanted = _letters(text)
        self.garbled += _letters(self._base.decode(old)) == wanted != _letters(self.encoder.decode(new))
        return None if old == new else new

    def _aligned(self, old: Item, new: Item, score: Score) -> Score:
        wanted, scored = ([token for part in item.parts for token in targets_of(part)] for item in (old, new))
        if wanted == scored:
            return score
        before, after = _edges(wanted, self._base), _edges(scored, self.encoder)
        losses = np.diff(np.interp(before, after, np.cumsum([0, *score.losses])))
        likeliest = list(wanted)
        for index, (target, guess) in enumerate(zip(scored, score.likeliest, strict=True)):
            if guess != target and target not in self.encoder.control:
                likeliest[bisect_left(before, (after[index] + after[index + 1]) / 2) - 1] = guess
        return score.model_copy(update={"losses": losses.tolist(), "likeliest": likeliest})


def _edges(tokens: list[int], encoder: Encoder) -> np.ndarray:
    """Where the tokens begin and end, as fractions of their text."""
    lengths = [1 if token in encoder.control else max(1, len(encoder.decode([token]))) for token in tokens]
    return np.cumsum([0, *lengths]) / max(1, sum(lengths))


def _letters(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())
