"""Rows of text, and labelled text as a subject."""

import copy
import hashlib
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.inputs.encode import plain_text
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.rows import Labelled, Row, Skipped, nothing_to_learn
from keeptune.jobs.examples.subject import ExampleSettings, Subject, model_digest
from keeptune.jobs.examples.vision import WholeBatch
from keeptune.jobs.tasks.learning import RATES, row_length
from keeptune.jobs.tasks.models.encoders import load_encoder
from keeptune.jobs.tasks.models.network import TaskModel
from keeptune.jobs.tasks.models.objective import TaskObjective, encode
from keeptune.jobs.tasks.records import Design
from keeptune.jobs.tasks.rows import token_counts, warn_of_cuts
from keeptune.jobs.tasks.settings import DEFAULT_MODEL
from keeptune.setup import defaults
from keeptune.setup.checks import warn_of_rows
from keeptune.train.loop import Optimisation

WORDS = "words"
_BUCKETS, _WORD_WIDTH, _MOST_WORDS = 1 << 16, 16, 256
_EXCERPT = 300

Rows = list[tuple[int, Row]]  # each with its position among all of the file's


def read_rows(
    source: Any, settings: ExampleSettings, warnings: progress.Warnings, strict: bool = True
) -> tuple[Reader, Rows]:
    reader = Reader(source, ReadOptions(settings.columns, None, settings.encoding, strict))
    everything = list(reader)
    skipped = [row for row in everything if isinstance(row, Skipped)]
    if len(skipped) == len(everything):
        raise nothing_to_learn(reader.name, skipped[0])
    for note in reader.notes:
        warnings.add(note)
    warn_of_rows(skipped, "cannot be used", reader.name, warnings)
    return reader, [(position, row) for position, row in enumerate(everything) if isinstance(row, Row)]


def _digest(rows: Rows) -> str:
    return hashlib.sha256(repr([(position, row.content) for position, row in rows]).encode()).hexdigest()


class TextSubject(Subject):
    def describe(self, reader: Reader, rows: Rows, tests: Rows) -> None:
        self.settings.refuse("text", "side", "augment", "permute", "recipe")
        self.name, self.reader, self.rows = reader.name, reader, [row for _, row in rows]
        self.digest = _digest(rows)
        if tests:
            self.inputs["test data"] = _digest(tests)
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
        self.describe(reader, rows, tests)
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
            length = settings.max_length or _MOST_WORDS
            words, lengths = _hashed_words(contents, length)
            self._all = Batch(
                {"words": words}, self.targets, torch.ones(len(words)), torch.arange(len(words))
            )
            self.objective, rate, self.epochs = WholeBatch(self.placement), 1e-2, settings.epochs or 10
        else:
            self._encoder, tokenizer = load_encoder(self.model_name)
            self.inputs["model"] = model_digest(self.model_name)
            length = row_length(settings.max_length, self._encoder, tokenizer)
            self._all = encode(contents, self.classes, 0, tokenizer, length)
            lengths = token_counts(contents[: len(rows)], tokenizer)
            self.objective = TaskObjective(self.placement, 2 * defaults.micro_batch_tokens(self.placement))
            rate, self.epochs = RATES["full"], settings.epochs or 5
        warn_of_cuts(self.name, lengths[: len(rows)], length, warnings)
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


def _hashed_words(contents: Sequence[Labelled], most: int) -> tuple[Tensor, list[int]]:
    """[rows, most], with zeros after each row's words, and how many each had before it was cut."""
    words, lengths = torch.zeros(len(contents), most, dtype=torch.long), []
    for row, content in enumerate(contents):
        found = re.findall(r"\w+", f"{content.pair or ''} {content.text}".lower())
        lengths.append(len(found))
        found = found[:most]
        words[row, : len(found)] = torch.tensor([1 + zlib.crc32(word.encode()) % _BUCKETS for word in found])
    return words, lengths
