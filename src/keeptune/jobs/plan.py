"""Everything that `tune` settles and checks before it loads any weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from keeptune import progress
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, tokenizer_digest
from keeptune.inputs.examples import Examples
from keeptune.inputs.reader import Reader
from keeptune.inputs.split import HeldOut, hold_out
from keeptune.jobs import defaults
from keeptune.jobs.settings import TuneSettings
from keeptune.jobs.sources import HELD_OUT, ProbeFile
from keeptune.jobs.vetting import read_probes, require_known_tokens, require_something_to_learn, warn_of_rows
from keeptune.measure.probes import Probe, builtin_probes, held_out_probe, tokens_of
from keeptune.models.placement import Placement, choose_placement
from keeptune.models.source import ModelSource
from keeptune.train.method import Language, Method

# A resumed run takes these from its folder: the machine, and with it the defaults, may have changed.
RESOLVED = "max_length", "batch_size", "steps", "probe_tokens", "lora", "lr", "precision"


@dataclass(frozen=True)
class Inputs:
    """What a run reads. Opening them is cheap, and fails at once for a missing file."""

    model: ModelSource
    data: Reader
    probes: list[ProbeFile]
    method_files: dict[str, Reader]

    @cached_property
    def digests(self) -> dict[str, str]:
        readers = {"data": self.data} | {
            f"{file.role} probe {file.name}": file.reader for file in self.probes
        }
        digests = {role: reader.digest() for role, reader in (readers | self.method_files).items()}
        return digests | {
            "model": self.model.digest,
            "tokenizer": tokenizer_digest(self.model.tokenizer),
        }


@dataclass(frozen=True)
class Plan:
    settings: TuneSettings  # as asked for; the fields below have every automatic choice made
    placement: Placement
    examples: Examples
    probes: list[Probe]
    language: Language
    warnings: progress.Warnings
    max_length: int
    batch_size: int
    steps: int
    probe_tokens: int
    micro_batch_tokens: int
    lora: int
    lr: float

    @property
    def precision(self) -> str:
        return self.placement.precision

    def resolved(self) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in (*RESOLVED, "micro_batch_tokens")}
        return self.settings.model_dump(mode="json") | chosen | {"device": self.placement.device.type}


def make_plan(inputs: Inputs, settings: TuneSettings, methods: list[Method], stored: dict[str, Any]) -> Plan:
    source, warnings = inputs.model, progress.Warnings()
    fixed = settings.model_copy(update={name: stored[name] for name in RESOLVED if name in stored})
    placement = choose_placement(settings.device, fixed.precision)
    encoder = Encoder(source.tokenizer, settings.system, settings.prompt_separator)
    corpus = Corpus(inputs.data, encoder)
    max_length = defaults.max_length(fixed.max_length, source, placement, corpus)
    everything = Examples(corpus, max_length)
    require_something_to_learn(everything)
    _describe(everything, settings, warnings)
    require_known_tokens(corpus.vocabulary, encoder, source)

    batch_size = fixed.batch_size or defaults.batch_size(everything, placement)
    tokens_per_step = round(min(batch_size, len(everything)) * everything.tokens / len(everything))
    probe_tokens = fixed.probe_tokens
    if probe_tokens is None:
        rough_steps = defaults.steps(fixed, everything, batch_size, source, placement)
        probe_tokens = defaults.probe_tokens(rough_steps * tokens_per_step, max_length)
    probes, held = _probes(inputs, everything, probe_tokens, warnings)
    if settings.group_by and not held.groups:
        warnings.add("--group-by has no effect, since no rows are held out.")
    examples = Examples(corpus, max_length, excluded=held.groups)
    require_something_to_learn(examples)
    if settings.group_by and examples.rows < 0.8 * everything.rows:
        warnings.add(
            f"The groups are so large that {1 - examples.rows / everything.rows:.0%} of the rows are held "
            "out. Group by a finer column, or give --eval-learn to train on them all."
        )
    steps = defaults.steps(fixed, examples, batch_size, source, placement)
    if steps * batch_size < len(examples) and not (settings.steps or settings.epochs):
        share = steps * batch_size / len(examples)
        warnings.add(
            f"With no GPU, the default of {steps} steps reads {share:.0%} of the data. --epochs 1 reads all."
        )

    files = {role: Corpus(reader, encoder) for role, reader in inputs.method_files.items()}
    for other in files.values():
        warn_of_rows(other.skipped(), "cannot be used", other.name, warnings)
        require_known_tokens(other.vocabulary, encoder, source)
    require_known_tokens(tokens_of(probes), encoder, source)
    measured = frozenset().union(*(probe.digests for probe in probes))
    micro_batch_tokens = settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
    reference = any(method.needs_reference for method in methods)
    lora = defaults.lora(fixed, source, placement, max(micro_batch_tokens, max_length), reference)
    return Plan(
        settings=settings,
        placement=placement,
        examples=examples,
        probes=probes,
        language=Language(encoder, max_length, source.context_length, tokens_per_step, files, measured),
        warnings=warnings,
        max_length=max_length,
        batch_size=batch_size,
        steps=steps,
        probe_tokens=probe_tokens,
        micro_batch_tokens=micro_batch_tokens,
        lora=lora,
        lr=fixed.lr or defaults.learning_rate(source, lora),
    )


def _describe(examples: Examples, settings: TuneSettings, warnings: progress.Warnings) -> None:
    corpus = examples.corpus
    windows = f", cut into {len(examples):,} windows" if examples.windowed else ""
    progress.note(f"{corpus.name}: {corpus.detected}; {examples.rows:,} rows{windows}.")
    for note in corpus.notes:
        warnings.add(note)
    warn_of_rows(examples.skipped(), "cannot be used", corpus.name, warnings)
    warn_of_rows(examples.truncated(), "had to be cut", corpus.name, warnings)
    if duplicates := corpus.duplicates():
        warnings.add(
            f"{duplicates:,} of the rows of {corpus.name} repeat an earlier one, and so count for more."
        )
    if settings.system is not None and not corpus.conversations and not corpus.encoder.template:
        warnings.add("--system applies to prompts and answers, and the data has none.")


def _probes(
    inputs: Inputs, examples: Examples, tokens: int, warnings: progress.Warnings
) -> tuple[list[Probe], HeldOut]:
    if not tokens:
        if inputs.probes:
            warnings.add("--probe-tokens 0 turns measuring off, so the probe files are not read.")
        return [], HeldOut()
    corpus, max_length = examples.corpus, examples.max_length
    probes = read_probes(inputs.probes, corpus.encoder, max_length, tokens, warnings)
    for probe in probes:
        if shared := corpus.count_among(probe.digests):
            effect = "shows memorising, not learning" if probe.role == "learn" else "hides forgetting"
            warnings.add(
                f"{shared:,} of the training rows are also in the probe {probe.name}, which then {effect}."
            )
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
