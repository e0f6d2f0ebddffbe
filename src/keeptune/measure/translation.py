"""Giving a model the probes as its own tokenizer and chat template make them.

Its losses are then laid over the base's tokens of the same text, so that the two models still pair.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Conversation, Labelled
from keeptune.inputs.windows import windows
from keeptune.measure.probes import Item, Probe, last_tokens
from keeptune.measure.scoring import Score, Scores, targets_of


class Translation:
    def __init__(self, probes: Sequence[Probe], base: Encoder, own: Encoder, context_length: int) -> None:
        self.encoder, self._base, self._context_length = own, base, context_length
        self.garbled = 0  # texts that its tokenizer does not give back as they were
        self.refused = 0  # rows that it cannot be given at all
        self._originals = probes
        self.probes = [replace(probe, items=[*map(self._item, probe.items)]) for probe in probes]

    def aligned(self, scores: Scores) -> Scores:
        return {
            old.name: [
                self._aligned(*row) for row in zip(old.items, new.items, scores[old.name], strict=True)
            ]
            for old, new in zip(self._originals, self.probes, strict=True)
        }

    def _item(self, item: Item) -> Item:
        prefix, room = self.encoder.prefix, self._context_length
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
            # Some tokenizers drop a leading space unless they see what it follows.
            before = part.ids[max(start, places[0] - 1) : places[0]]
            text = base.decode(before + tokens)[len(base.decode(before)) :]
            tokens = self._compare(text) or tokens
            ids, trained = ids + tokens, trained + [mark] * len(tokens)
        if not (trained[0] and start):
            return [Tokens(ids, [False, *trained[1:]])]
        # With no start token nothing predicts the first, and leaving its loss out would look like a gain.
        return [Tokens([*base.prefix, ids[0]], [False] * start + [True]), Tokens(ids, [False, *trained[1:]])]

    def _compare(self, text: str) -> list[int] | None:
        """Its own tokens for a text, if they are not the base's."""
        old, new = self._base.bare(text), self.encoder.bare(text)
        # A tokenizer that drops or flattens characters makes the text easier, so no loss would show it.
        self.garbled += (
            _letters(self._base.decode(old)) == _letters(text) != _letters(self.encoder.decode(new))
        )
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
        return Score(losses=losses.tolist(), likeliest=likeliest, chosen=score.chosen)


def _edges(tokens: list[int], encoder: Encoder) -> np.ndarray:
    """Where the tokens begin and end, as shares of their text."""
    lengths = [1 if token in encoder.control else max(1, len(encoder.decode([token]))) for token in tokens]
    return np.cumsum([0, *lengths]) / max(1, sum(lengths))


def _letters(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())
