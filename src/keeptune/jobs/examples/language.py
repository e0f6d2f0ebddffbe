"""Text for a language model as a subject."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, Tokens, tokenizer_digest
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Skipped, Text
from keeptune.inputs.windows import windows
from keeptune.jobs.examples.records import TokenCount
from keeptune.jobs.examples.subject import ExampleSettings
from keeptune.jobs.examples.texts import Rows, TextSubject
from keeptune.models import adapters
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM
from keeptune.models.source import ModelSource
from keeptune.setup import defaults
from keeptune.setup.checks import warn_of_rows
from keeptune.train.loop import Optimisation

_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
_TOKENS_SHOWN = 20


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
            self._encoded(one, length, name, warnings)
            for one, name in ((rows, reader.name), (tests, "--eval"))
        )
        if not rows:
            raise InputError(f"No row of {reader.name} has a token to learn. Raise --max-length.")
        self.describe(reader, rows, tests)
        self.inputs |= {"model": source.digest, "tokenizer": tokenizer_digest(source.tokenizer)}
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
            losses = [
                self.objective.predict(model, part).losses.cpu() for part in self.parts(model, rows, seed)
            ]
        return float(torch.cat(processes.pooled(losses)).mean())
