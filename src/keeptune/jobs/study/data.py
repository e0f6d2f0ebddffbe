"""A study's data sets: split by row into training, validation and test, cut into blocks, and mixed.

A study counts tokens, so it trains on blocks of one length and not on rows. Blocks overlap by one token,
which makes each token of a data set a target in exactly one block. As in pretraining, a block may span rows.
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.corpus import Corpus, HeldOut, hold_out
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.files import hub
from keeptune.inputs.files.hub import NotFetched, streamed_file
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.jobs.study.plan import DataPlan, StudyPlan
from keeptune.measure.probes import Probe, file_probe, held_out_probe, probe_key
from keeptune.reporting.formats import count
from keeptune.seeds import keyed_seed
from keeptune.setup.rows import warn_of_file

# A probe reads about this far into a row. Its start alone, such as a file's header, would not represent it.
_WINDOWS_A_ROW = 8


class Blocks:
    """The corpus's `rows` end to end, in that order. What is left after the last whole block is not used."""

    def __init__(self, corpus: Corpus, rows: NDArray[Any], length: int) -> None:
        self._corpus, self._rows, self._length = corpus, rows, length
        self._ends = np.cumsum(corpus.rows["length"][rows])

    def __len__(self) -> int:
        return (int(self._ends[-1]) - 1) // (self._length - 1) if len(self._ends) else 0

    def __getitem__(self, index: int) -> Tokens:
        if not 0 <= index < len(self):
            raise IndexError(index)
        position = index * (self._length - 1)
        place = int(np.searchsorted(self._ends, position, side="right"))
        offset = position - (int(self._ends[place - 1]) if place else 0)
        ids: list[int] = []
        trained: list[bool] = []
        while len(ids) < self._length:
            part = self._corpus.tokens(int(self._rows[place]), offset, offset + self._length - len(ids))
            ids, trained, place, offset = ids + part.ids, trained + part.trained, place + 1, 0
        # A model with a start token has never read text without one. It replaces the first, untrained one.
        return Tokens([*(self._corpus.encoder.prefix or ids[:1]), *ids[1:]], [False, *trained[1:]])


@dataclass(frozen=True)
class Draw:
    """`count` blocks an epoch from those of a data set in [first, last).

    Each epoch continues where the one before ended, and starts over when the range runs out.
    """

    name: str
    first: int
    last: int
    count: int


class Mixture:
    """The batch of any step. An epoch holds each draw's blocks, shuffled together."""

    def __init__(self, draws: Sequence[Draw], blocks: dict[str, Blocks], batch_size: int, seed: int) -> None:
        self._draws, self._blocks, self._batch_size, self._seed = draws, blocks, batch_size, seed
        self._starts = np.cumsum([0, *(draw.count for draw in draws)])
        self.steps_per_epoch = math.ceil(int(self._starts[-1]) / batch_size)
        self._order = lru_cache(maxsize=1)(self._shuffle)

    def _shuffle(self, epoch: int) -> NDArray[Any]:
        return np.random.default_rng(keyed_seed(self._seed, "order", epoch)).permutation(self._starts[-1])

    def _owners(self, places: NDArray[Any]) -> NDArray[Any]:
        return np.searchsorted(self._starts, places, side="right") - 1

    def __call__(self, step: int) -> Batch:
        epoch, position = divmod(step, self.steps_per_epoch)
        places = self._order(epoch)[position * self._batch_size : (position + 1) * self._batch_size]
        examples, ids = [], []
        for place, owner in zip(places.tolist(), self._owners(places).tolist(), strict=True):
            draw = self._draws[owner]
            nth = epoch * draw.count + place - int(self._starts[owner])
            block = draw.first + nth % (draw.last - draw.first)
            examples.append(self._blocks[draw.name][block])
            ids.append(block * len(self._draws) + owner)
        return collate(examples, ids)

    def tokens_within(self, steps: int, stride: int) -> Counter[str]:
        """How many of each data set's tokens the first `steps` steps train, at `stride` a block."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        begun = self._owners(self._order(epochs)[: rest * self._batch_size])
        counts = Counter[str]()
        for owner, draw in enumerate(self._draws):
            counts[draw.name] += stride * (epochs * draw.count + int((begun == owner).sum()))
        return counts


@dataclass(frozen=True)
class DataSet:
    """A stream that a dry run did not fetch has only its name, as `identity`."""

    identity: str = ""  # a hash of its file, and of which rows train
    blocks: Blocks | None = None
    test: Probe | None = None
    validation: Probe | None = None
    vocabulary: Sequence[int] = ()  # the token ids in the rows that it can train on or hold out

    @cached_property
    def validation_key(self) -> str | None:
        return probe_key(self.validation) if self.validation else None


def choose_sources(plan: StudyPlan, given: Mapping[str, Source], origin: str) -> dict[str, Source]:
    for name in given.keys() - plan.data.keys():
        raise InputError(f"--data {name}: {origin} has no such data set. It has: {', '.join(plan.data)}.")
    sources = {name: given.get(name, data.source) for name, data in plan.data.items()}
    if lacking := [name for name, source in sources.items() if source is None]:
        flags = " ".join(f"--data {name}=FILE" for name in lacking)
        raise InputError(f"data.{lacking[0]} in {origin} has no source. Add {flags}.")
    return {name: source for name, source in sources.items() if source is not None}


def open_source(data: DataPlan, source: Source, encoding: str | None, fetch: bool) -> Reader | None:
    """None for a stream that is not in the cache, unless told to `fetch` it."""
    options = ReadOptions(data.columns, data.group_by, data.encoding or encoding)
    # A file given in place of a streamed source is read like any other.
    if data.stream_rows and isinstance(source, str) and (source == data.source or hub.parse_id(source)):
        try:
            source = streamed_file(source, data.stream_rows, fetch)
        except NotFetched:
            return None
    return Reader(source, options)


def reader_key(reader: Reader) -> list[object]:
    """What decides its rows, wherever the file lies."""
    return [reader.digest(), dict(reader.options.columns), reader.options.encoding]


def read_sets(
    plan: StudyPlan, readers: Mapping[str, Reader], encoder: Encoder, warnings: progress.Warnings
) -> dict[str, DataSet]:
    probes = {
        name: file_probe(name, "learn", reader, encoder, plan.max_length, plan.probe_tokens)
        for name, reader in readers.items()
        if plan.data[name].use == "probe"
    }
    for name, probe in probes.items():
        warn_of_file(readers[name], probe.skipped, "cannot be measured", warnings)
    corpora = {name: Corpus(reader, encoder) for name, reader in readers.items() if name not in probes}
    held = {name: _hold_out(plan, name, corpus, warnings) for name, corpus in corpora.items()}
    # Two sets may share rows, and what one holds out the other must not train on.
    measured = frozenset().union(
        *(probe.digests for probe in probes.values()),
        *(corpora[name].rows["digest"][list(part.rows)].tolist() for name, part in held.items()),
    )
    sets = {name: DataSet(name, test=probes.get(name)) for name in plan.data}
    for name, corpus in corpora.items():
        sets[name] = _split(plan, name, readers[name], corpus, held[name], measured, warnings)
    return sets


def _hold_out(plan: StudyPlan, name: str, corpus: Corpus, warnings: progress.Warnings) -> HeldOut:
    warn_of_file(corpus, corpus.skipped(), "cannot be used", warnings)
    if plan.data[name].use == "train":
        return HeldOut()
    held = hold_out(corpus, _WINDOWS_A_ROW * plan.max_length, 2 * plan.probe_tokens)
    rows = tuple(row for row in held.rows if corpus.rows[row]["first_target"] < plan.max_length)
    if len(rows) < 2:
        raise InputError(
            f"data.{name} ({corpus.name}) has too few rows to hold some out for validation and test: it "
            f'needs 20 whose prompts fit max_length. Give more, or set use = "train".'
        )
    if long := int((corpus.rows["first_target"] >= plan.max_length).sum()):
        warnings.add(
            f"In {long:,} of the {len(corpus):,} rows of {name}, the prompt fills max_length. Such rows "
            "are not measured, and their answers train without the whole prompt. Raise max_length."
        )
    return HeldOut(held.groups, rows)


def _split(
    plan: StudyPlan,
    name: str,
    reader: Reader,
    corpus: Corpus,
    held: HeldOut,
    measured: frozenset[int],
    warnings: progress.Warnings,
) -> DataSet:
    def among(column: str, digests: frozenset[int]) -> np.ndarray:
        return np.isin(corpus.rows[column], np.fromiter(digests, np.uint64, len(digests)))

    own, probed = among("group", held.groups), among("digest", measured)
    if shared := int((probed & ~own).sum()):
        warnings.add(
            f"Another set's probe holds {count(shared, 'row')} of {name}, which will not be trained on."
        )
    rows = np.flatnonzero(~(own | probed))
    # The order of the digests is random, and the same for every seed: a set's first tokens are a fair sample.
    digests = corpus.rows["digest"][rows]
    order = np.argsort(digests, kind="stable")
    blocks = Blocks(corpus, rows[order], plan.max_length)
    if not len(blocks):
        raise InputError(
            f"data.{name} ({corpus.name}) has under {plan.max_length} tokens to train on. Give more."
        )
    # A row's digest is blind to spacing and to system turns, so the file's own is needed too.
    content = hashlib.sha256(json.dumps(reader_key(reader), sort_keys=True).encode())
    content.update(digests[order].tobytes())
    content.update(corpus.rows["length"][rows[order]].tobytes())
    test, validation = (
        held_out_probe(name, corpus, part, plan.max_length, plan.probe_tokens) if part else None
        for part in (held.rows[::2], held.rows[1::2])
    )
    return DataSet(content.hexdigest(), blocks, test, validation, corpus.vocabulary)
