"""Choosing the rows that a run is measured on, and those that steer it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.corpus import Corpus, HeldOut, Rule, hold_out, training_only_documents
from keeptune.inputs.examples import Examples
from keeptune.inputs.rows import content_digest
from keeptune.jobs.tune.history import History
from keeptune.jobs.tune.inputs import Inputs
from keeptune.measure.probes import Item, LongContext, Probe, builtin_probes, file_probe, held_out_probe
from keeptune.measure.steering import OVERSAMPLING, general_rows, split_steering_rows
from keeptune.setup.rows import read_probes
from keeptune.setup.sources import HELD_OUT, TRAINED_ON

_DOCUMENT_TOKENS = 64  # A text this long is taken to say something that no other row does.
_PLACES_NAMED = 40


def choose_probes(
    inputs: Inputs,
    examples: Examples,
    history: History,
    tokens: int,
    rule: Rule,
    pairs: bool,
    warnings: progress.Warnings,
    cuts: bool,
) -> tuple[list[Probe], HeldOut]:
    """Unless the user's own length `cuts` them, a probe's rows may be longer than any training row."""
    if not tokens:
        if inputs.probes:
            warnings.add("--probe-tokens 0 turns measuring off, so the probe files are not read.")
        return [], HeldOut()
    corpus, max_length, window = examples.corpus, examples.max_length, examples.window
    long_context = LongContext(corpus.encoder, window, tokens, inputs.model.context_length)
    room = 0 if cuts else long_context.reach
    probes = read_probes(inputs.probes, corpus.encoder, max_length, tokens, warnings, room, pairs, window)
    untrained = [_untrained(probe, corpus) for probe in probes]
    left_out = {
        old.name for old, new in zip(probes, untrained, strict=True) if len(new.items) < len(old.items)
    }
    _warn_of_overlap(_with_earlier(probes, history), left_out, corpus, warnings)
    probes = _with_earlier([*map(long_context.extended, untrained)], history)
    held = HeldOut()
    if not any(probe.role == "learn" for probe in probes):
        held = hold_out(corpus, max_length, tokens, rule)
        if held.rows:
            probes.insert(0, held_out_probe(HELD_OUT, corpus, held.rows, max_length, tokens, window))
            _describe_held_out(held, corpus, warnings)
        elif rule == "documents" and (taught := training_only_documents(corpus)):
            held = HeldOut()
            # With no digests it bars no row from replay in this stage.
            sample = held_out_probe(TRAINED_ON, corpus, taught, max_length, tokens, window)
            # Its rows are training rows, so the run folder does not quote them.
            probes.insert(0, replace(sample, digests=frozenset(), private=True))
            if not corpus.whole:
                warnings.add(
                    f"Every document is taught, and none is held out. So the probe {TRAINED_ON} shows how "
                    "well the model took in the text that it read. To measure it on other text, give "
                    "--eval-learn."
                )
        else:
            held = HeldOut()
            warnings.add(
                f"{corpus.name} has too few different rows to hold any out, so learning is not measured."
            )
    return probes + builtin_probes(corpus.encoder, inputs.model.context_length, tokens), held


def _describe_held_out(held: HeldOut, corpus: Corpus, warnings: progress.Warnings) -> None:
    groups = np.fromiter(held.groups, np.uint64)
    rows = np.concatenate([part[np.isin(part["group"], groups)] for _, part in corpus.chunks()])
    count = "1 row is" if len(rows) == 1 else f"{len(rows):,} rows are"
    message = f"{count} held out, to measure learning: {held.share:.1%} of the tokens."
    texts = rows[rows["document"]]
    if not len(texts) or texts["length"].max() < _DOCUMENT_TOKENS:
        progress.note(f"{message} To train on every row, give --eval-learn FILE.")
        return
    lines: dict[str, set[int]] = {}
    for row in texts:
        lines.setdefault(corpus.files[row["file"]], set()).add(int(row["line"]))
    places = [
        f"{file}, starting on line {listed([*map(str, sorted(starts))], _PLACES_NAMED)}"
        for file, starts in lines.items()
    ]
    warnings.add(
        f"{message} What they say is not taught. To teach it all, give other text as --eval-learn FILE, or "
        "turn measuring off with --probe-tokens 0. Held out:\n  " + "\n  ".join(places)
    )


def _warn_of_overlap(
    probes: list[Probe], left_out: set[str], corpus: Corpus, warnings: progress.Warnings
) -> None:
    for probe in probes:
        if shared := corpus.count_among(probe.digests):
            effect = (
                "which then shows memorising" if probe.role == "learn" else "and say nothing of forgetting"
            )
            effect = "which is measured without them" if probe.name in left_out else effect
            warnings.add(f"{shared:,} of the training rows are also in the probe {probe.name}, {effect}.")


def without_trained(probe: Probe, is_trained: Callable[[Item], bool]) -> Probe:
    """A keep probe without the rows that are trained on, which would hide the forgetting of the others.

    A file to learn is scored whole, as `check` or any other tool would score it. The longest document is
    asked about as an item with its content and no tokens.
    """
    if probe.role != "keep" or not probe.items:
        return probe
    if not (items := [item for item in probe.items if not is_trained(item)]):
        return replace(probe, unmeasured=1.0)
    if (longest := probe.longest) and is_trained(Item(longest.line, [], content=longest.content)):
        longest = None
    return replace(probe, items=items, longest=longest)


def _untrained(probe: Probe, corpus: Corpus) -> Probe:
    wanted = np.fromiter(probe.digests, np.uint64)
    trained = {int(one) for _, rows in corpus.chunks() for one in np.intersect1d(rows["digest"], wanted)}
    return without_trained(probe, lambda one: bool(one.content and content_digest(one.content) in trained))


def _with_earlier(probes: list[Probe], history: History) -> list[Probe]:
    earlier = history.probes()
    if taken := {probe.name for probe in probes} & {probe.name for probe in earlier}:
        raise InputError(
            f"The probe name {min(taken)} is an earlier stage's. Name the file, as in NAME=FILE."
        )
    return probes + earlier


def choose_steering(
    inputs: Inputs,
    probes: list[Probe],
    examples: Examples,
    tokens: int,
    pairs: bool,
    warnings: progress.Warnings,
    cuts: bool,
) -> tuple[list[Probe], list[Probe]]:
    """The probes, less any rows that steer, and those that do."""
    encoder = examples.corpus.encoder
    readers = {file.name: file.reader for file in inputs.probes}
    long_context = LongContext(encoder, examples.window, tokens, inputs.model.context_length)
    room = max(examples.max_length, 0 if cuts else long_context.reach)

    def sample(name: str, size: int) -> Probe:
        probe = file_probe(name, "keep", readers[name], encoder, examples.window, size, room, pairs)
        return _untrained(probe, examples.corpus)

    verifying, steering = [], []
    for probe in probes:
        if probe.role == "keep" and not probe.builtin:
            if probe.name in readers:
                # Rows are set aside by their windows, so the documents are joined only afterwards.
                larger = sample(probe.name, round(OVERSAMPLING * tokens))
                probe, rows = split_steering_rows(sample(probe.name, tokens), larger)
                probe = long_context.extended(probe, rows)
            else:
                probe, rows = split_steering_rows(probe, probe)
            if rows:
                steering.append(replace(rows, skipped=[]))
                progress.note(
                    f"{probe.name}: {len(rows.items):,} rows steer, and {len(probe.items):,} others verify."
                )
            else:
                warnings.add(f"{probe.name} has too few rows to spare any for steering. It only verifies.")
        verifying.append(probe)
    if not encoder.labels:
        steering.append(general_rows(encoder, inputs.model.context_length, tokens))
    return verifying, steering
