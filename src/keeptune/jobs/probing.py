"""Choosing the rows that a run is measured on, and those that steer it."""

from dataclasses import replace

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import Examples
from keeptune.inputs.split import HeldOut, hold_out
from keeptune.jobs.lineage import Lineage, stages_of
from keeptune.jobs.opened import Inputs
from keeptune.jobs.sources import HELD_OUT
from keeptune.jobs.vetting import (
    read_probes,
)
from keeptune.measure.probes import Probe, builtin_probes, file_probe, held_out_probe
from keeptune.measure.steering import OVERSAMPLING, general_rows, set_aside


def earlier_stages(inputs: Inputs, encoder: Encoder, warnings: progress.Warnings) -> Lineage:
    run = inputs.model.run
    if inputs.broken and stages_of(inputs.broken.run) > stages_of(run) + 1:
        warnings.add(
            f"{inputs.broken.name} has earlier stages that BASE lacks, and what they taught is neither "
            "protected nor measured. To keep it, give the run folder of the stage before as BASE."
        )
    return Lineage.of(run, encoder, warnings) if run else Lineage()


def choose_probes(
    inputs: Inputs, examples: Examples, lineage: Lineage, tokens: int, warnings: progress.Warnings
) -> tuple[list[Probe], HeldOut]:
    if not tokens:
        if inputs.probes:
            warnings.add("--probe-tokens 0 turns measuring off, so the probe files are not read.")
        return [], HeldOut()
    corpus, max_length = examples.corpus, examples.max_length
    probes = read_probes(inputs.probes, corpus.encoder, max_length, tokens, warnings)
    probes = _with_lessons(probes, lineage)
    _warn_of_overlap(probes, corpus, warnings)
    held = HeldOut()
    if not any(probe.role == "learn" for probe in probes):
        held = hold_out(corpus, max_length, tokens)
        if held.rows:
            probes.insert(0, held_out_probe(HELD_OUT, corpus, held.rows, max_length, tokens))
            progress.note(f"{len(held.rows):,} rows are held out, to measure learning.")
        else:
            held = HeldOut()
            warnings.add(
                f"{corpus.name} has too few different rows to hold any out, so learning is not measured."
            )
    return probes + builtin_probes(corpus.encoder, inputs.model.context_length, tokens), held


def _warn_of_overlap(probes: list[Probe], corpus: Corpus, warnings: progress.Warnings) -> None:
    for probe in probes:
        if shared := corpus.count_among(probe.digests):
            effect = "shows memorising, not learning" if probe.role == "learn" else "hides forgetting"
            warnings.add(
                f"{shared:,} of the training rows are also in the probe {probe.name}, which then {effect}."
            )


def _with_lessons(probes: list[Probe], lineage: Lineage) -> list[Probe]:
    lessons = lineage.probes()
    if taken := {probe.name for probe in probes} & {probe.name for probe in lessons}:
        raise InputError(
            f"The probe name {min(taken)} is an earlier stage's. Name the file, as in NAME=FILE."
        )
    return probes + lessons


def choose_steering(
    inputs: Inputs, probes: list[Probe], examples: Examples, tokens: int, warnings: progress.Warnings
) -> tuple[list[Probe], list[Probe]]:
    """The probes, less any rows that steer, and those that do."""
    encoder = examples.corpus.encoder
    readers = {file.name: file.reader for file in inputs.probes}
    verifying, steering = [], []
    for probe in probes:
        if probe.role == "keep" and not probe.builtin:
            larger, size = probe, round(OVERSAMPLING * tokens)
            if probe.name in readers:
                larger = file_probe(
                    probe.name, "keep", readers[probe.name], encoder, examples.max_length, size
                )
            probe, rows = set_aside(probe, larger)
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
