"""A trainer's rows in keeptune's form, read without moving its sampler or its random state."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import IterableDataset

from keeptune import processes
from keeptune.errors import InputError, first_line
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Text, content_digest
from keeptune.integrations.starting_model import keyed_randomness
from keeptune.measure.probes import Item, Probe
from keeptune.seeds import keyed_seed

IGNORED = -100  # transformers' label for a token that carries no loss
_SURVEYED_ROWS = 256
_STREAMED_ROWS = 2048
_ROWS_PER_READ = 64
_OTHER_MEDIA = "pixel_values", "input_features", "input_values"


class Rows:
    """What a data loader holds, as its collator gives it to the model. A stream is its first rows."""

    def __init__(self, loader: Any, name: str) -> None:
        self.name = name
        self.streamed = isinstance(loader.dataset, IterableDataset)
        self._collator = loader.collate_fn
        # Each process may have its own part of a stream, and all must work from the same rows.
        self._rows = processes.gathered(self._head(loader.dataset))[0] if self.streamed else loader.dataset
        self.paired = bool(len(self)) and _is_pair(self._collated(0))

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, indices: Sequence[int]) -> list[tuple[int, Tokens]]:
        """Each sequence with its row's index. A packed row has several, and one with no loss has none.

        A pair has its chosen answer and then its rejected one.
        """
        with keyed_randomness(keyed_seed("rows", *indices)):
            return [(index, part) for index in indices for part in self._sequences(index)]

    def _collated(self, index: int) -> Any:
        try:
            return self._collator([self._rows[index]])
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(
                f"The collator cannot take row {index + 1} of the trainer's {self.name}: "
                f"{first_line(error)}. Tokenise the rows as the trainer needs them."
            ) from error

    def _sequences(self, index: int) -> list[Tokens]:
        collated = self._collated(index)
        if self.paired:
            labels = collated["input_ids"].masked_fill(collated["completion_mask"] == 0, IGNORED)
            collated = {**collated, "labels": labels}
        self._require_labelled_text(collated)
        found = (part for row in range(len(collated["input_ids"])) for part in self._unpack(collated, row))
        scored = [part for part in found if any(part.trained)]
        return [] if self.paired and len(scored) < 2 else scored

    @cached_property
    def sample(self) -> list[Tokens]:
        """The sequences of a fixed sample of the rows."""
        parts = [part for _, part in self.read(self._shuffled(_SURVEYED_ROWS))]
        if not parts:
            raise InputError(
                f"No token of the trainer's {self.name} carries loss. Check its labels, and that "
                "truncation leaves room for the answers."
            )
        return parts

    @property
    def longest(self) -> int:
        return max(map(len, self.sample))

    @property
    def tokens_per_row(self) -> float:
        return sum(map(len, self.sample)) / min(len(self), _SURVEYED_ROWS)

    def spread(self, most: int) -> Iterator[Tokens]:
        """The sequences of all the rows, or of a fixed sample if there are more."""
        return (part for _, part in self._in_chunks(most))

    def probe(self, name: str, encoder: Encoder, max_length: int, tokens: int) -> Probe:
        """A fixed sample of the rows, scored on the tokens that the trainer's labels pick."""
        items: list[Item] = []
        digests: set[int] = set()
        spent = 0
        sequences = self._in_chunks(tokens)
        for index, whole in sequences:
            if spent >= tokens:
                break
            if self.paired:  # the trainer has cut it to its own limit
                rejected = next(sequences)[1]
                items.append(Item.of_pair(index + 1, whole, rejected, max(len(whole), len(rejected))))
                spent += len(whole)
            elif any((part := whole.cut(0, max_length)).trained):
                items.append(Item(index + 1, [part], has_answer=not all(part.trained[1:])))
                spent += len(part)
            words = [token for token in whole.ids if token not in encoder.control]
            digests.add(content_digest(Text(encoder.decode(words))))
        if not items:
            raise InputError(
                f"The trainer's {self.name} has nothing to measure in its first {max_length} tokens. "
                "Check its labels, or give eval_learn=."
            )
        return Probe(name, "learn", items, digests=frozenset(digests))

    def _in_chunks(self, most: int) -> Iterator[tuple[int, Tokens]]:
        order = self._shuffled(most)
        chunks = (order[first : first + _ROWS_PER_READ] for first in range(0, len(order), _ROWS_PER_READ))
        return chain.from_iterable(map(self.read, chunks))

    def _shuffled(self, most: int) -> list[int]:
        return random.Random(0).sample(range(len(self)), min(most, len(self)))

    def _head(self, stream: Any) -> list[Any]:
        try:
            # The trainer has yet to read the original, which may be good for one pass only.
            duplicate = copy.deepcopy(stream)
        except TypeError as error:
            raise InputError(
                f"The trainer's {self.name} is a stream that cannot be read twice ({first_line(error)}). "
                "Open its source in __iter__, or use a datasets.IterableDataset."
            ) from error
        with keyed_randomness(keyed_seed("stream")):
            return list(islice(duplicate, _STREAMED_ROWS))

    def _require_labelled_text(self, collated: Any) -> None:
        if not (isinstance(collated, Mapping) and "input_ids" in collated and "labels" in collated):
            raise InputError(
                f"The batches of the trainer's {self.name} have no input_ids and labels. keeptune works "
                "with SFTTrainer, DPOTrainer, and a Trainer whose collator gives both."
            )
        if any(key.startswith(_OTHER_MEDIA) for key in collated):
            raise InputError(
                f"The trainer's {self.name} holds images or sound, and keeptune reads text only. "
                "Train without it, and measure the saved model on text with `keeptune check`."
            )

    def _unpack(self, collated: Mapping[str, Any], row: int) -> Iterator[Tokens]:
        ids, labels = (torch.as_tensor(collated[key][row]) for key in ("input_ids", "labels"))
        mask, positions = collated.get("attention_mask"), collated.get("position_ids")
        if labels.shape != ids.shape or ((labels != ids) & (labels != IGNORED)).any():
            raise InputError(
                f"The labels of the trainer's {self.name} are not its input_ids. Make each label the token "
                f"at the same position, or {IGNORED}: the model shifts them itself."
            )
        starts = []
        if mask is not None and torch.as_tensor(mask).ndim == 2:
            real = torch.as_tensor(mask[row]).bool()
            ids, labels = ids[real], labels[real]
        elif positions is not None:
            # As in transformers, a packed sequence begins wherever the positions stop counting up.
            starts = ((torch.as_tensor(positions[row]).diff() != 1).nonzero().flatten() + 1).tolist()
        for start, end in pairwise([0, *starts, len(ids)]):
            yield Tokens(ids[start:end].tolist(), [False, *(labels[start + 1 : end] != IGNORED).tolist()])


def _is_pair(collated: Any) -> bool:
    """DPOTrainer's collator makes two sequences of a row, and marks their answers."""
    keys = collated.keys() if isinstance(collated, Mapping) else ()
    return "completion_mask" in keys and "labels" not in keys and len(collated.get("input_ids", ())) == 2


def batches_per_step(args: Any) -> int:
    """Of `train_batch_size` rows, over all processes."""
    return args.gradient_accumulation_steps * (
        1 if args.accelerator_config.split_batches else args.world_size
    )


class StepBatches:
    """The rows of any optimiser step: the micro-batches of all processes together.

    They come from a copy of the trainer's sampler. Its default one is seeded by the epoch, so these are
    the very rows of that step, and those past the last step are rows that training has yet to see.
    """

    def __init__(self, rows: Rows, loader: Any, args: Any) -> None:
        self._rows, self._dataset = rows, loader.dataset
        sampler = loader.batch_sampler
        sampler = sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler
        self._sampler = None if rows.streamed else self._duplicate(sampler)
        self._batch_size, self._accumulated = args.train_batch_size, batches_per_step(args)
        self._seed = args.seed
        self._order = lru_cache(maxsize=1)(self._epoch)

    def __call__(self, step: int) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        group = self._order(epoch)[position * self._accumulated : (position + 1) * self._accumulated]
        found = self._rows.read([int(row) for rows in group for row in rows])
        if not found:  # every label of this step is masked, and an empty batch is of use to no method
            return self(step + 1)
        return collate([part for _, part in found], [row for row, _ in found])

    @cached_property
    def steps_per_epoch(self) -> int:
        return -(-len(self._order(0)) // self._accumulated)

    def _duplicate(self, sampler: Any) -> Any:
        return copy.deepcopy(sampler, {id(self._dataset): self._dataset})

    def _epoch(self, epoch: int) -> list[list[int]]:
        if self._sampler is None:
            rows = range(len(self._rows))
            return [list(rows[first : first + self._batch_size]) for first in rows[:: self._batch_size]]
        sampler = self._duplicate(self._sampler)
        for part in sampler, getattr(sampler, "sampler", None):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
        with keyed_randomness(keyed_seed(self._seed, "order", epoch)):
            return list(sampler)
