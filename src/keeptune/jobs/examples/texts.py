"""Labelled text, and text for a language model, as subjects."""

import copy
import hashlib
import re
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, Tokens, plain_text
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.rows import Labelled, Row, Skipped, Text, nothing_to_learn
from keeptune.inputs.windows import windows
from keeptune.jobs import defaults
from keeptune.jobs.examples.subject import ExampleSettings, Subject
from keeptune.jobs.tasks.learning import RATES, row_length
from keeptune.jobs.tasks.settings import DEFAULT_MODEL
from keeptune.jobs.vetting import warn_of_rows
from keeptune.models import adapters
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM
from keeptune.models.source import ModelSource
from keeptune.models.tasks.encoders import load_encoder
from keeptune.models.tasks.network import TaskModel
from keeptune.models.tasks.objective import TaskObjective, encode
from keeptune.models.vision import WholeBatch
from keeptune.runs.examples import TokenCount
from keeptune.runs.tasks import Design
from keeptune.train.loop import Optimisation

WORDS = "words"
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
_BUCKETS, _WORD_WIDTH, _MOST_WORDS = 1 << 16, 16, 256
_EXCERPT, _TOKENS_SHOWN = 300, 20

Rows = list[tuple[int, Row]]  # each with its position among all of the file's


def read_rows(source: Any, settings: ExampleSettings, warnings: progress.Warnings) -> tuple[Reader, Rows]:
    reader = Reader(source, ReadOptions(settings.columns, None, settings.encoding))
    everything = list(reader)
    skipped = [row for row in everything if isinstance(row, Skipped)]
    if len(skipped) == len(everything):
        raise nothing_to_learn(reader.name, skipped[0])
    for note in reader.notes:
        warnings.add(note)
    warn_of_rows(skipped, "cannot be used", reader.name, warnings)
    return reader, [(position, row) for position, row in enumerate(everything) if isinstance(row, Row)]


class TextSubject(Subject):
    def describe(self, reader: Reader, rows: Rows) -> None:
        self.settings.refuse("text", "side", "augment", "permute", "recipe")
        self.name, self.reader, self.rows = reader.name, reader, [row for _, row in rows]
        self.digest = hashlib.sha256(
            repr([(position, row.content) for position, row in rows]).encode()
        ).hexdigest()
        self.positions = np.array([position for position, _ in rows])
        self.places = [
            ("" if row.file == reader.name else f"{row.file}, ") + f"line {row.line}" for row in self.rows
        ]

    def exhibit(self, row: int) -> dict[str, str]:
        content = self.rows[row].content
        whole = (
            " | ".join(filter(None, [content.text, content.pair])) if isinstance(content, Labelled) else None
        )
        return {"text": (whole or plain_text(content, None, "\n"))[:_EXCERPT]}


class LabelledTexts(TextSubject):
    """Under an encoder that is tuned whole, or under a bag of words, which is a hundred times as quick."""

    kind = "labelled text"

    def __init__(
        self, reader: Reader, rows: Rows, tests: Rows, settings: ExampleSettings, warnings: progress.Warnings
    ) -> None:
        super().__init__(settings)
        self.describe(reader, rows)
        contents: list[Any] = [row.content for _, row in (*rows, *tests)]
        if odd := next((row for _, row in (*rows, *tests) if not isinstance(row.content, Labelled)), None):
            raise InputError(
                f"{odd.file}, line {odd.line}: it has no label, and {self.name} has. Give rows of one kind."
            )
        labels = [content.label for content in contents]
        self.set_labels(labels[: len(rows)], labels[len(rows) :], warnings)
        self.model_name, self.batch_size = settings.model or DEFAULT_MODEL, settings.batch_size or 32
        self._encoder: Any = None
        if self.model_name == WORDS:
            words = _hashed_words(contents, settings.max_length or _MOST_WORDS)
            self._all = Batch(
                {"words": words}, self.targets, torch.ones(len(words)), torch.arange(len(words))
            )
            self.objective, rate, self.epochs = WholeBatch(self.placement), 1e-2, settings.epochs or 10
        else:
            self._encoder, tokenizer = load_encoder(self.model_name)
            length = row_length(settings.max_length, self._encoder, tokenizer)
            self._all = encode(contents, self.classes, 0, tokenizer, length)
            self.objective = TaskObjective(self.placement, 2 * defaults.micro_batch_tokens(self.placement))
            rate, self.epochs = RATES["full"], settings.epochs or 5
        self.optimisation = Optimisation(settings.lr or rate)

    def new_model(self) -> nn.Module:
        if self._encoder is None:
            bag = nn.EmbeddingBag(_BUCKETS + 1, _WORD_WIDTH, padding_idx=0)
            nn.init.normal_(bag.weight, std=0.01)
            return nn.Sequential(bag, nn.Linear(_WORD_WIDTH, len(self.classes)))
        model = TaskModel(copy.deepcopy(self._encoder), Design(encoder="full", width=0))
        model.add_task(self.classes)
        return model

    def batch(self, units: list[int], seed: int, step: int | None = None) -> Batch:
        return self._all.select(units)


def _hashed_words(contents: Sequence[Labelled], most: int) -> Tensor:
    """[rows, most], with zeros after each row's words."""
    words = torch.zeros(len(contents), most, dtype=torch.long)
    for row, content in enumerate(contents):
        found = re.findall(r"\w+", f"{content.pair or ''} {content.text}".lower())[:most]
        words[row, : len(found)] = torch.tensor([1 + zlib.crc32(word.encode()) % _BUCKETS for word in found])
    return words


class Language(TextSubject):
    """Events are counted for each token that carries loss: it is right when it is the model's likeliest."""

    kind = "language"

    def __init__(
        self, reader: Reader, rows: Rows, tests: Rows, settings: ExampleSettings, warnings: progress.Warnings
    ) -> None:
        super().__init__(settings)
        self.model_name = settings.model or _LANGUAGE_MODEL
        self._source = source = ModelSource(self.model_name)
        if source.labels:
            raise InputError(
                f"{source.name} is a classifier, and {reader.name} has no labels. Give a language model."
            )
        self._encoder, length = (
            Encoder(source.tokenizer),
            defaults.max_length(settings.max_length, source, self.placement),
        )
        (rows, parts), (tests, test_parts) = (
            self._encoded(one, length, reader.name, warnings) for one in (rows, tests)
        )
        if not rows:
            raise InputError(f"No row of {reader.name} has a token to learn. Raise --max-length.")
        self.describe(reader, rows)
        self.tests, self._units = len(tests), [one for row in (*parts, *test_parts) for one in row]
        self._first_unit = np.cumsum([0, *map(len, (*parts, *test_parts))])
        self._first_slot = torch.tensor([0, *(sum(one.trained) for one in self._units)]).cumsum(0)
        self._row_slots = self._first_slot[self._first_unit[: len(self) + 1]].numpy()
        self.epochs, self.batch_size = settings.epochs or 3, settings.batch_size or 4
        self.optimisation = Optimisation(settings.lr or defaults.learning_rate(source, 0))

    def _encoded(
        self, rows: Rows, length: int, name: str, warnings: progress.Warnings
    ) -> tuple[Rows, list[list[Tokens]]]:
        usable, parts, skipped, cut = [], [], [], []
        for position, row in rows:
            try:
                tokens = self._encoder.for_training(row.content)
                own = (
                    windows(tokens, length, self._encoder.prefix)
                    if isinstance(row.content, Text)
                    else [tokens.cut(0, length)]
                )
                if not any(own[0].trained):
                    raise UnusableRow(f"no token of it carries loss within --max-length {length}")
            except UnusableRow as error:
                skipped.append(Skipped(row.file, row.line, str(error)))
                continue
            if len(own) == 1 and len(tokens) > length:
                cut.append(Skipped(row.file, row.line, f"it needs --max-length {len(tokens)}"))
            usable.append((position, row))
            parts.append(own)
        warn_of_rows(skipped, "cannot be used", name, warnings)
        warn_of_rows(cut, "had to be cut", name, warnings)
        return usable, parts

    def new_model(self) -> nn.Module:
        base = self._source.load(self.placement, torch.float32, merge=True)
        self.objective = CausalLM(self.placement, defaults.micro_batch_tokens(self.placement)).fitted(base)
        return adapters.trainable(base, 0, 0)

    def batch(self, units: list[int], seed: int, step: int | None = None) -> Batch:
        return collate([self._units[unit] for unit in units], units)

    def units_of(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(*self._first_unit[row : row + 2]) for row in rows])

    @property
    def slots(self) -> int:
        return int(self._row_slots[-1])

    def slots_of(self, part: Batch) -> Tensor:
        scored = part.weights.cpu() != 0
        return (self._first_slot[part.row_ids.cpu(), None] + scored.cumsum(1) - 1)[scored]

    def by_row(self, scores: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Events add up, and the rest are means over the tokens. Most tokens are never learned, so a row is
        never learned only if none of them is."""

        def total(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(np.nan_to_num(values.astype(float)), self._row_slots[:-1])

        with np.errstate(invalid="ignore"):
            rows = {name: total(one) / total(~np.isnan(one.astype(float))) for name, one in scores.items()}
        events, learned = (
            total(scores[name]).astype(int) for name in ("forgetting_events", "learning_events")
        )
        return rows | {
            "forgetting_events": events,
            "forgetting_score": events,
            "learning_events": learned,
            "never_learned": learned == 0,
            "unforgettable": (events == 0) & (learned > 0),
            "tokens": np.array([end - start for start, end in pairwise(self._row_slots)]),
        }

    def forgotten_tokens(self, events: np.ndarray) -> list[TokenCount]:
        units = self._units[: self._first_unit[len(self)]]
        ids = np.array(
            [token for one in units for token, trained in zip(one.ids, one.trained, strict=True) if trained]
        )
        counts, totals = np.bincount(ids), np.bincount(ids, events).astype(int)
        return [
            TokenCount(
                token=self._encoder.decode([token]),
                occurrences=counts[token],
                forgetting_events=totals[token],
            )
            for token in np.argsort(-totals, kind="stable")[:_TOKENS_SHOWN].tolist()
            if totals[token]
        ]

    def measure(self, model: nn.Module, rows: np.ndarray, seed: int) -> float:
        with evaluating(model):
            return float(
                torch.cat(
                    [self.objective.predict(model, part).losses for part in self.parts(rows, seed)]
                ).mean()
            )
