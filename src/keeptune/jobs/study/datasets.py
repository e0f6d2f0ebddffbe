"""A study's data sets: opened, split by row into training, validation and test, and cut into blocks."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder
from keeptune.inputs.files import hub
from keeptune.inputs.files.streamed import NotFetched, streamed_file
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.inputs.split import HeldOut, hold_out
from keeptune.jobs.study.mixture import Blocks
from keeptune.jobs.study.schema import DataPlan, StudyPlan
from keeptune.measure.probes import Probe, file_probe, held_out_probe
from keeptune.reporting.formats import count
from keeptune.setup.checks import warn_of_rows

# A probe reads about this far into a row. Its opening alone, such as a tune's header, would not stand for it.
_WINDOWS_A_ROW = 8


@dataclass(frozen=True)
class DataSet:
    identity: str = ""  # a hash of its file, and of which rows train
    blocks: Blocks | None = None
    test: Probe | None = None
    validation: Probe | None = None
    vocabulary: Sequence[int] = ()  # the token ids in the rows that it can train on or hold out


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


def reading_key(reader: Reader) -> list[object]:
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
        for note in readers[name].notes:
            warnings.add(note)
        warn_of_rows(probe.skipped, "cannot be measured", readers[name].name, warnings)
    corpora = {name: Corpus(reader, encoder) for name, reader in readers.items() if name not in probes}
    held = {name: _hold_out(plan, name, corpus, warnings) for name, corpus in corpora.items()}
    # Two sets may share rows, and what one holds out the other must not train on.
    measured = frozenset().union(
        *(probe.digests for probe in probes.values()),
        *(corpora[name].rows["digest"][list(part.rows)].tolist() for name, part in held.items()),
    )
    return {
        name: DataSet(test=probes[name])
        if name in probes
        else _split(plan, name, readers[name], corpora[name], held[name], measured, warnings)
        for name in readers
    }


def _hold_out(plan: StudyPlan, name: str, corpus: Corpus, warnings: progress.Warnings) -> HeldOut:
    for note in corpus.notes:
        warnings.add(note)
    warn_of_rows(corpus.skipped(), "cannot be used", corpus.name, warnings)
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
    content = hashlib.sha256(json.dumps(reading_key(reader), sort_keys=True).encode())
    content.update(digests[order].tobytes())
    content.update(corpus.rows["length"][rows[order]].tobytes())
    test, validation = (
        held_out_probe(name, corpus, part, plan.max_length, plan.probe_tokens) if part else None
        for part in (held.rows[::2], held.rows[1::2])
    )
    return DataSet(content.hexdigest(), blocks, test, validation, corpus.vocabulary)
