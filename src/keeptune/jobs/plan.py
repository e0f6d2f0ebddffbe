"""Everything that `tune` settles and checks before it loads any weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.examples import Batches, Examples
from keeptune.inputs.split import Rule
from keeptune.inputs.updates import Updates
from keeptune.inputs.weighted import Weighted
from keeptune.jobs import defaults
from keeptune.jobs.encoding import encoder_for, share_labels
from keeptune.jobs.guard import versions
from keeptune.jobs.lineage import Lineage
from keeptune.jobs.opened import Inputs
from keeptune.jobs.probing import choose_probes, choose_steering, earlier_stages
from keeptune.jobs.settings import TuneSettings
from keeptune.jobs.vetting import (
    require_known_tokens,
    require_something_to_keep,
    require_something_to_learn,
    warn_of_rows,
)
from keeptune.measure.probes import Probe, tokens_of
from keeptune.methods.logbook import Logbook, require_trackers
from keeptune.methods.plateau import FEWEST_ROWS
from keeptune.models.placement import Placement, choose_placement, launcher_wants_fsdp
from keeptune.reporting.formats import count
from keeptune.runs.cache import digest_of
from keeptune.train.method import Language, Method
from keeptune.train.stack import require_shardable

# A resumed run takes these from its folder: the machine, and with it the defaults, may have changed.
RESOLVED = "max_length", "batch_size", "steps", "probe_tokens", "lora", "lr", "precision"


@dataclass(frozen=True)
class Plan:
    settings: TuneSettings  # as asked for; the fields below have every automatic choice made
    placement: Placement
    examples: Examples
    probes: list[Probe]
    steering: list[Probe]  # the rows that hold the run to its budget; none if nothing does
    lineage: Lineage
    language: Language
    warnings: progress.Warnings
    max_length: int
    batch_size: int
    steps: int
    probe_tokens: int
    micro_batch_tokens: int
    gradient_checkpointing: bool
    lora: int
    lr: float
    lr_settled: bool  # or else it is yet to be tried on the model
    stops_early: bool
    finds_new_tokens: bool  # a checkpoint from release 0.1 has no embeddings for them
    split: Rule
    logbook: Logbook = field(default_factory=Logbook)

    @property
    def precision(self) -> str:
        return self.placement.precision

    @property
    def loaded_dtype(self) -> torch.dtype | None:
        """Weights about to be trained whole must not pass through bf16 on the way."""
        return None if self.lora else torch.float32

    @cached_property
    def batches(self) -> Batches:
        return Batches(self.examples, self.batch_size, self.settings.seed)

    def resolved(self) -> dict[str, Any]:
        chosen = {
            name: getattr(self, name) for name in (*RESOLVED, "micro_batch_tokens", "gradient_checkpointing")
        }
        chosen |= {"steered": bool(self.steering), "earlier_stages": len(self.lineage.lessons)}
        chosen |= {"stops_early": self.stops_early, "split": self.split}
        chosen |= {"finds_new_tokens": self.finds_new_tokens}
        return self.settings.model_dump(mode="json") | chosen | {"device": self.placement.device.type}


def make_plan(inputs: Inputs, settings: TuneSettings, methods: list[Method], stored: dict[str, Any]) -> Plan:
    source, warnings = inputs.model, progress.Warnings()
    fixed = settings.model_copy(update={name: stored[name] for name in RESOLVED if name in stored})
    placement = _placement(fixed, methods, bool(inputs.broken))
    require_trackers(settings.log)
    if source.labels and inputs.broken:
        share_labels(source, inputs.broken, warnings)
    encoder = encoder_for(source, inputs.data, fixed, placement, warnings)
    if settings.adapter and source.labels and len(source.labels) != source.config.num_labels:
        raise InputError(
            "An adapter cannot add labels to its base. Leave out --adapter to get a merged model."
        )
    corpus = Corpus(inputs.data, encoder)
    max_length = defaults.max_length(fixed.max_length, source, placement, corpus)
    everything = Examples(corpus, max_length)
    require_something_to_learn(everything)
    _describe(everything, settings, warnings)
    require_known_tokens(corpus.vocabulary, encoder, source)
    everything = Weighted(corpus, max_length, inputs.data.repeats)

    batch_size = fixed.batch_size or defaults.batch_size(everything, placement)
    tokens_per_step = round(min(batch_size, len(everything)) * everything.tokens / len(everything))
    probe_tokens = fixed.probe_tokens
    if probe_tokens is None:
        rough_steps = defaults.steps(fixed, everything, batch_size)
        probe_tokens = defaults.probe_tokens(rough_steps * tokens_per_step, max_length)
    # A run that began without lessons or steering goes on without them.
    lineage = (
        earlier_stages(inputs, encoder, warnings) if not stored or stored.get("earlier_stages") else Lineage()
    )
    updates = Updates.in_data(inputs.data)
    for file in inputs.probes if updates.answers else ():
        file.reader.sieve = updates.outdates if file.role == "keep" else None
    split: Rule = stored.get("split", "rows") if stored else "documents"
    probes, held = choose_probes(inputs, everything, lineage, probe_tokens, split, warnings)
    if probe_tokens:
        require_something_to_keep(probes, settings.budget, warnings)
    steering: list[Probe] = []
    if settings.budget is not None and (not stored or stored.get("steered")):
        if any(method.steerable for method in methods):
            probes, steering = choose_steering(inputs, probes, everything, probe_tokens, warnings)
        else:
            progress.note("No method of this run has a strength to steer, so the budget only judges it.")
    if settings.group_by and not held.groups:
        warnings.add("--group-by has no effect, since no rows are held out.")
    examples = Weighted(corpus, max_length, inputs.data.repeats, excluded=held.groups)
    require_something_to_learn(examples)
    if settings.group_by and examples.rows < 0.8 * everything.rows:
        warnings.add(
            f"The groups are so large that {1 - examples.rows / everything.rows:.0%} of the rows are held "
            "out. Group by a finer column, or give --eval-learn to train on them all."
        )
    steps = defaults.steps(fixed, examples, batch_size)
    if inputs.broken:
        steps = steps if fixed.steps or fixed.epochs else defaults.distilling_steps(steps)
        if held.rows:
            warnings.add(
                "The model to repair may have been trained on the held-out rows, so part of its learning "
                "there may be memorising. --eval-learn takes rows that it never saw."
            )
    open_ended = not (settings.steps or settings.epochs or inputs.broken) and len(examples) >= FEWEST_ROWS

    files = {role: Corpus(reader, encoder.for_replay()) for role, reader in inputs.method_files.items()}
    for other in files.values():
        warn_of_rows(other.skipped(), "cannot be used", other.name, warnings)
        require_known_tokens(other.vocabulary, encoder, source)
    require_known_tokens(tokens_of(probes), encoder, source)
    measured = frozenset().union(*(probe.digests for probe in probes))
    teachers = (bool(steering) or any(method.needs_reference for method in methods)) + bool(inputs.broken)
    full, free = defaults.footprint(fixed, source, placement, teachers, methods), placement.free_bytes()
    most = settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
    lora = defaults.lora(_with_rank_for(methods, fixed), full, max(most, max_length), free)
    if stored.get("device") == placement.device.type and not settings.micro_batch_tokens:
        # Other micro-batches would round differently.
        fixed = fixed.model_copy(update={"micro_batch_tokens": stored.get("micro_batch_tokens")})
    checkpointing, micro_batch_tokens = defaults.room(fixed, replace(full, lora=lora), max_length, most, free)
    return Plan(
        settings=settings,
        placement=placement,
        examples=examples,
        probes=probes,
        steering=steering,
        lineage=lineage,
        split=split,
        language=Language(
            encoder,
            max_length,
            source.context_length,
            tokens_per_step,
            files,
            measured,
            lineage.rows(probes),
            updates.subjects,
            digest_of([source.digest, source.labels, bool(lora), versions()]),
        ),
        warnings=warnings,
        max_length=max_length,
        batch_size=batch_size,
        steps=steps,
        probe_tokens=probe_tokens,
        micro_batch_tokens=micro_batch_tokens,
        gradient_checkpointing=checkpointing,
        lora=lora,
        lr=fixed.lr or defaults.learning_rate(source, lora),
        # A classifier's batch has too few targets for one step to tell anything.
        lr_settled=bool(fixed.lr or source.labels),
        finds_new_tokens=stored.get("finds_new_tokens", not stored),
        stops_early=stored.get(
            "stops_early", open_ended and not stored and steps * batch_size >= 2 * len(examples)
        ),
    )


def _placement(settings: TuneSettings, methods: list[Method], repairing: bool) -> Placement:
    placement = choose_placement(settings.device, settings.precision, settings.fsdp or launcher_wants_fsdp())
    if placement.fsdp:
        if repairing or settings.four_bit:
            raise InputError(
                f"{'repair' if repairing else '--4bit'} needs whole weights. Start it without FSDP."
            )
        require_shardable(methods)
    return placement


def _with_rank_for(methods: list[Method], settings: TuneSettings) -> TuneSettings:
    """Some methods need LoRA, and some cannot have it."""
    if settings.lora is None and not settings.adapter and any("lora" in method.exempt for method in methods):
        settings = settings.model_copy(update={"lora": 0})
    for name in (method.name for method in methods if method.merges):
        if settings.adapter:
            raise InputError(
                f"{name} changes the weights under its adapter too. Leave out --adapter and --4bit."
            )
        if settings.lora is None:
            settings = settings.model_copy(update={"lora": defaults.LORA_RANK})
    return settings


def _describe(examples: Examples, settings: TuneSettings, warnings: progress.Warnings) -> None:
    corpus = examples.corpus
    windows = f", cut into {len(examples):,} windows" if examples.windowed else ""
    progress.note(f"{corpus.name}: {corpus.detected}; {count(examples.rows, 'row')}{windows}.")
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
