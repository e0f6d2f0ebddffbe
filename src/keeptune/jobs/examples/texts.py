"""Experiments on rows of text: with labels for a classifier, or without for a language model."""

import copy
import hashlib
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, Tokens, plain_text, tokenizer_digest, windows
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.inputs.rows import Content, Conversation, Labelled, Row, Skipped, Text
from keeptune.jobs.examples.experiment import ExampleSettings, Experiment, WholeBatch, model_digest
from keeptune.jobs.examples.records import TokenCount
from keeptune.jobs.tasks.data import token_counts, warn_of_cuts
from keeptune.jobs.tasks.network import TaskModel, TaskObjective, encode, load_encoder, row_length
from keeptune.jobs.tasks.records import Design
from keeptune.jobs.tasks.trainer import DEFAULT_MODEL, LEARNING_RATES
from keeptune.models import adapters
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM
from keeptune.models.source import ModelSource
from keeptune.setup import defaults
from keeptune.setup.rows import read_rows, warn_of_rows
from keeptune.train.loop import Optimisation

_WORDS = "words"
_BUCKETS, _WORD_WIDTH, _MOST_WORDS = 1 << 16, 16, 256
_EXCERPT = 300
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
_TOKENS_SHOWN = 20
_SAID = "role", "content", "reasoning_content", "tool_calls"

Rows = list[tuple[int, Row]]  # each with its position among all of the file's


def open_texts(data: Any, test: Any, settings: ExampleSettings, warnings: progress.Warnings) -> Experiment:
    settings.refuse("text", "side", "augment", "permute", "recipe")
    options = ReadOptions(settings.columns, None, settings.encoding)
    reader = Reader(data, options)
    rows = list(read_rows(reader, warnings))
    tests = [] if test is None else list(read_rows(Reader(test, replace(options, strict=False)), warnings))
    kind = ClassifierExperiment if isinstance(rows[0][1].content, Labelled) else LanguageExperiment
    return kind(reader, rows, tests, settings, warnings)


def _digest(rows: Rows, spell: Callable[[Content], str]) -> str:
    listed = ", ".join(f"({position}, {spell(row.content)})" for position, row in rows)
    return hashlib.sha256(f"[{listed}]".encode()).hexdigest()


def _as_stored(content: Content) -> str:
    """Rankings store a hash of this. It leaves out a conversation's options, ids, names and loss marks."""
    if not isinstance(content, Conversation):
        return repr(content)
    turns = [{key: value for key, value in turn.items() if key in _SAID} for turn in content.messages]
    for turn in turns:
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
    return f"Conversation(messages={turns!r}, tools={content.tools!r})"


def _markup(content: Content) -> str:
    """With what `_as_stored` leaves out, which changes the tokens that are trained on."""
    return repr((content.messages, content.options)) if isinstance(content, Conversation) else ""


class TextExperiment(Experiment):
    def describe(self, reader: Reader, rows: Rows, tests: Rows) -> None:
        self.name, self.reader, self.rows = reader.name, reader, [row for _, row in rows]
        self.digest = _digest(rows, _as_stored)
        if tests:
            self.inputs["test data"] = _digest(tests, _as_stored)
        if any(isinstance(row.content, Conversation) for _, row in rows):
            self.newer_inputs["markup of the data"] = _digest([*rows, *tests], _markup)
        self.positions = np.array([position for position, _ in rows])
        self.places = [
            ("" if row.file == reader.name else f"{row.file}, ") + f"line {row.line}" for row in self.rows
        ]

    def preview(self, row: int) -> dict[str, str]:
        content = self.rows[row].content
        if isinstance(content, Labelled):
            return {"text": " | ".join(filter(None, [content.text, content.pair]))[:_EXCERPT]}
        return {"text": plain_text(content, None, "\n")[:_EXCERPT]}


class ClassifierExperiment(TextExperiment):
    """With an encoder that is fine-tuned whole, or with a bag of words, which is a hundred times as quick."""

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
        if self.model_name == _WORDS:
            length = settings.max_length or _MOST_WORDS
            words, lengths = _hashed_words(contents, length)
            weights, row_ids = torch.ones(len(words)), torch.arange(len(words))
            self._all = Batch({"words": words}, self.targets, weights, row_ids)
            self.objective, lr, self.epochs = WholeBatch(self.placement), 1e-2, settings.epochs or 10
        else:
            self._encoder, tokenizer = load_encoder(self.model_name)
            self.inputs["model"] = model_digest(self.model_name)
            length = row_length(settings.max_length, self._encoder, tokenizer)
            self._all = encode(contents, self.classes, 0, tokenizer, length)
            lengths = token_counts(contents[: len(rows)], tokenizer)
            self.objective = TaskObjective(self.placement, 2 * defaults.micro_batch_tokens(self.placement))
            lr, self.epochs = LEARNING_RATES["full"], settings.epochs or 5
        warn_of_cuts(self.name, lengths[: len(rows)], length, warnings)
        self.optimisation = Optimisation(settings.lr or lr)

    def new_model(self, checkpoint: Path | None = None) -> nn.Module:
        if self._encoder is None:
            bag = nn.EmbeddingBag(_BUCKETS + 1, _WORD_WIDTH, padding_idx=0)
            nn.init.normal_(bag.weight, std=0.01)
            return nn.Sequential(bag, nn.Linear(_WORD_WIDTH, len(self.classes)))
        model = TaskModel(copy.deepcopy(self._encoder), Design(encoder="full", width=0))
        model.add_task(self.classes)
        return model

    def batch(self, samples: list[int], seed: int, step: int | None = None) -> Batch:
        return self._all.select(samples)


def _hashed_words(contents: Sequence[Labelled], most: int) -> tuple[Tensor, list[int]]:
    """[rows, most], with zeros after each row's words, and how many each had before it was cut."""
    words, lengths = torch.zeros(len(contents), most, dtype=torch.long), []
    for row, content in enumerate(contents):
        found = re.findall(r"\w+", f"{content.pair or ''} {content.text}".lower())
        lengths.append(len(found))
        found = found[:most]
        words[row, : len(found)] = torch.tensor([1 + zlib.crc32(word.encode()) % _BUCKETS for word in found])
    return words, lengths


class LanguageExperiment(TextExperiment):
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
        self._encoder = Encoder(source.tokenizer)
        length = defaults.max_length(settings.max_length, source, self.placement)
        rows, parts = self._encoded(rows, length, reader.name, warnings)
        tests, test_parts = self._encoded(tests, length, "--eval", warnings)
        if not rows:
            raise InputError(f"No row of {reader.name} has a token to learn. Raise --max-length.")
        self.describe(reader, rows, tests)
        self.inputs |= {"model": source.digest, "tokenizer": tokenizer_digest(source.tokenizer)}
        self.tests, self._samples = len(tests), [one for row in (*parts, *test_parts) for one in row]
        self._first_sample = np.cumsum([0, *map(len, (*parts, *test_parts))])
        self._first_slot = torch.tensor([0, *(sum(one.trained) for one in self._samples)]).cumsum(0)
        self._row_slots = self._first_slot[self._first_sample[: len(self) + 1]].numpy()
        self.epochs, self.batch_size = settings.epochs or 3, settings.batch_size or 4
        self.optimisation = Optimisation(settings.lr or defaults.learning_rate(source, 0))

    def _encoded(
        self, rows: Rows, length: int, name: str, warnings: progress.Warnings
    ) -> tuple[Rows, list[list[Tokens]]]:
        """The usable rows, and the samples of each. A long text has several, and a conversation is cut."""
        usable, parts, skipped, cut = [], [], [], []
        for position, row in rows:
            try:
                tokens = self._encoder.for_training(row.content)
                is_text = isinstance(row.content, Text)
                own = windows(tokens, length, self._encoder.prefix) if is_text else [tokens.cut(0, length)]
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

    def new_model(self, checkpoint: Path | None = None) -> nn.Module:
        base = self._source.load(self.placement, torch.float32, merge=True)
        self.objective = CausalLM(self.placement, defaults.micro_batch_tokens(self.placement)).fitted(base)
        return adapters.trainable(base, 0, 0, checkpoint=checkpoint)

    def batch(self, samples: list[int], seed: int, step: int | None = None) -> Batch:
        return collate([self._samples[sample] for sample in samples], samples)

    def samples_of(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(*self._first_sample[row : row + 2]) for row in rows])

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
            "tokens": np.diff(self._row_slots),
        }

    def forgotten_tokens(self, events: np.ndarray) -> list[TokenCount]:
        samples = self._samples[: self._first_sample[len(self)]]
        ids = np.concatenate([np.array(one.ids)[np.array(one.trained, bool)] for one in samples])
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
            parts = self.micro_batches(model, rows, seed)
            losses = [self.objective.predict(model, part).losses.cpu() for part in parts]
        return float(torch.cat(processes.pooled(losses)).mean())
