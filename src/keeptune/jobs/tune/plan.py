"""Everything that `tune` settles and checks before it loads any weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.corpus import Corpus, Rule
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import Batches, Examples, Weighted
from keeptune.inputs.facts import Updates
from keeptune.inputs.reader import Reader
from keeptune.jobs.tune.history import History
from keeptune.jobs.tune.inputs import Inputs
from keeptune.jobs.tune.probes import choose_probes, choose_steering
from keeptune.measure.probes import Probe, last_tokens, tokens_of
from keeptune.measure.task_score import TaskEval
from keeptune.methods import takes_pairs
from keeptune.methods.observers import require_trackers
from keeptune.models.placement import Placement, choose_placement, launcher_wants_fsdp
from keeptune.models.source import ModelSource
from keeptune.models.tree import usual_prefix
from keeptune.reporting.formats import count, dpo
from keeptune.runs.cache import digest_of
from keeptune.setup import defaults
from keeptune.setup.measurement import Measurement, sample_of
from keeptune.setup.memory import Footprint
from keeptune.setup.rows import (
    encoder_for,
    method_corpus,
    require_known_tokens,
    require_something_to_keep,
    require_something_to_learn,
    warn_of_rows,
)
from keeptune.setup.run import versions
from keeptune.setup.settings import TuneSettings
from keeptune.setup.sources import ProbeFile
from keeptune.train.method import Method, TextContext, require_shardable

# A resumed run takes these from its folder: the machine, and with it the defaults, may have changed.
RESOLVED = "max_length", "window", "batch_size", "steps", "probe_tokens", "lora", "lr", "precision"
_ROWS_FOR_PREFIX = 64


@dataclass(frozen=True)
class Plan:
    settings: TuneSettings  # as asked for; the fields below have every automatic choice made
    base: ModelSource  # a classifier with the data's labels too
    methods: list[Method]
    measurement: Measurement
    placement: Placement
    examples: Examples
    probes: list[Probe]
    steering: list[Probe]  # the rows that hold the run to its budget; none if nothing does
    history: History
    language: TextContext
    warnings: progress.Warnings
    max_length: int
    window: int | None  # of a document, if that is shorter
    longest_pass: int  # the tokens of the longest row, or of both rows of a pair
    batch_size: int
    steps: int
    probe_tokens: int
    micro_batch_tokens: int
    prefix_tokens: int  # that the rows share
    offloads: bool  # the starting model, between its uses
    memory: Footprint
    gradient_checkpointing: bool
    lora: int
    lr: float
    lr_settled: bool  # or else it is yet to be tried on the model
    stops_early: bool
    finds_new_tokens: bool  # a checkpoint from release 0.1 has no embeddings for them
    split: Rule
    pairs: bool  # preference pairs are read whole, and not as their chosen answers
    beta: float | None  # where the data is such pairs, and so is trained on by DPO
    quiz_cost: int = 0  # in scored tokens, of what the command asks each model besides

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

    @cached_property
    def earlier_tasks(self) -> dict[str, TaskEval]:
        return self.history.tasks(self.probes, self.language.encoder, self.language.context_length)

    def resolved(self) -> dict[str, Any]:
        chosen = {
            name: getattr(self, name) for name in (*RESOLVED, "micro_batch_tokens", "gradient_checkpointing")
        }
        chosen |= {"steered": bool(self.steering), "earlier_stages": len(self.history.stages)}
        chosen |= {
            "stops_early": self.stops_early,
            "split": self.split,
            "pairs": self.pairs,
            "beta": self.beta,
        }
        chosen |= {"finds_new_tokens": self.finds_new_tokens}
        chosen |= {"methods": {one.name: one.settings.model_dump(mode="json") for one in self.methods}}
        return self.settings.model_dump(mode="json") | chosen | {"device": self.placement.device.type}


def make_plan(
    inputs: Inputs,
    settings: TuneSettings,
    methods: list[Method],
    stored: dict[str, Any],
    teachers: int = 0,
    placement: Placement | None = None,
) -> Plan:
    """`stored` has the choices of a run to resume. `teachers` counts the models held besides the base."""
    warnings = progress.Warnings()
    inputs.model.require_trainable(settings.adapter and not inputs.tuned, begun=bool(stored))
    fixed = settings.model_copy(update={name: stored[name] for name in RESOLVED if name in stored})
    placement = placement or choose_placement(
        fixed.device, fixed.precision, fixed.fsdp or launcher_wants_fsdp()
    )
    _require_supported(settings, methods, placement)
    encoder = encoder_for(inputs.model, inputs.data, fixed, placement, warnings)
    base = inputs.model.with_labels(encoder.labels)
    # A run that began before there was DPO resumes on the chosen answers, and a repair distils those.
    pairs = stored.get("pairs", not (stored or settings.chosen_only or inputs.tuned))
    ranked = _with_rank_for(methods, fixed)
    # The config's dtype will do here. The weights must not be downloaded before the data is checked.
    _, kept = _starting_model(methods, settings.budget is not None, base, str(base.config.dtype), placement)
    need = defaults.footprint(fixed, base, placement, teachers + kept, methods)
    every_row = _read_rows(inputs.data, encoder, base, ranked, need, pairs, warnings)
    corpus, max_length, window = every_row.corpus, every_row.max_length, every_row.window
    beta = _beta(corpus, settings, stored)
    if beta and settings.lora_dropout:
        warnings.add("--lora-dropout has no effect, since DPO reads its pairs with dropout off.")

    usual = defaults.usual_examples(every_row, inputs.data.repeats)
    batch_size = fixed.batch_size or defaults.batch_size(usual, placement)
    tokens_per_step = round(min(batch_size, len(usual)) * usual.tokens / len(usual))
    probe_tokens = fixed.probe_tokens
    if probe_tokens is None:
        rough_steps = defaults.steps(fixed, every_row, batch_size)
        probe_tokens = defaults.probe_tokens(rough_steps * tokens_per_step, window)

    updates = Updates.in_data(inputs.data)
    inputs = replace(inputs, model=base, probes=[_less_updated(file, updates) for file in inputs.probes])
    # A run that began without earlier stages or steering resumes without them.
    history = (
        History.of(inputs, encoder, warnings) if not stored or stored.get("earlier_stages") else History()
    )
    split: Rule = stored.get("split", "rows") if stored else "documents"
    cuts = bool(settings.max_length)
    probes, held = choose_probes(inputs, every_row, history, probe_tokens, split, pairs, warnings, cuts)
    if probe_tokens:
        require_something_to_keep(probes, settings.budget, warnings)
    steering: list[Probe] = []
    if settings.budget is not None and (not stored or stored.get("steered")):
        if any(method.steerable for method in methods):
            probes, steering = choose_steering(inputs, probes, every_row, probe_tokens, pairs, warnings, cuts)
        else:
            progress.note("No method of this run has a strength to steer, so the budget only judges it.")
    examples = Weighted(corpus, max_length, inputs.data.repeats, held.groups, window=window)
    _check_split(examples, every_row, settings, warnings)
    steps = defaults.steps(fixed, examples, batch_size)
    stops_early = not stored and defaults.stops_early(
        settings, len(examples), steps * batch_size / len(examples)
    )

    files = {
        role: method_corpus(reader, encoder, base, warnings) for role, reader in inputs.method_files.items()
    }
    require_known_tokens(tokens_of(probes), encoder, base)
    taught = sample_of(examples)
    prefix = 0 if encoder.labels else usual_prefix([row.ids for row in taught[:_ROWS_FOR_PREFIX]])
    offloadable, kept = _starting_model(methods, bool(steering), base, base.stored_dtype, placement)
    # Every position of a replayed row has logits, so of a very long one only the end is replayed.
    replayed = max(window, defaults.longest_window(placement))
    earlier = [[last_tokens(row, replayed, encoder.prefix) for row in rows] for rows in history.rows(probes)]
    sides = 2 if beta else 1
    longest_pass = max([sides * max_length, *(len(row) for rows in earlier for row in rows)])
    need = replace(defaults.for_rows(need, fixed, corpus, window), teachers=teachers + kept, prefix=prefix)
    lora, memory, micro_batch_tokens = _fit_memory(need, ranked, sides * window, longest_pass, stored)
    lr = (
        defaults.dpo_learning_rate(base, lora, steps, methods) if beta else defaults.learning_rate(base, lora)
    )
    return Plan(
        settings=settings,
        base=base,
        methods=methods,
        measurement=Measurement(
            probes, encoder, settings, base.context_length, prompts=inputs.prompts, taught=taught
        ),
        placement=placement,
        examples=examples,
        probes=probes,
        steering=steering,
        history=history,
        split=split,
        pairs=pairs,
        beta=beta,
        language=TextContext(
            encoder,
            max_length,
            base.context_length,
            tokens_per_step,
            files,
            measured=frozenset().union(*(probe.digests for probe in probes)),
            earlier_rows=earlier,
            window=window,
            outdated=updates.subjects,
            base_digest=digest_of([base.digest, base.labels, bool(lora), versions()]),
        ),
        warnings=warnings,
        max_length=max_length,
        window=window if window < max_length else None,
        longest_pass=longest_pass,
        batch_size=batch_size,
        steps=steps,
        probe_tokens=probe_tokens,
        micro_batch_tokens=micro_batch_tokens,
        prefix_tokens=prefix,
        offloads=offloadable and not lora,
        memory=memory,
        gradient_checkpointing=memory.checkpointing,
        lora=lora,
        lr=fixed.lr or lr,
        # A classifier's batch has too few targets for one step to tell anything.
        lr_settled=bool(fixed.lr or base.labels),
        finds_new_tokens=stored.get("finds_new_tokens", not stored),
        stops_early=stored.get("stops_early", stops_early),
    )


def _require_supported(settings: TuneSettings, methods: list[Method], placement: Placement) -> None:
    if placement.fsdp:
        if settings.four_bit:
            raise InputError("--4bit needs whole weights. Start it without FSDP.")
        require_shardable(methods)
    require_trackers(settings.log)


def _read_rows(
    data: Reader,
    encoder: Encoder,
    base: ModelSource,
    settings: TuneSettings,
    need: Footprint,
    pairs: bool,
    warnings: progress.Warnings,
) -> Weighted:
    if settings.adapter and base.labels and len(base.labels) != base.config.num_labels:
        raise InputError(
            "An adapter cannot add labels to its base. Leave out --adapter to get a merged model."
        )
    corpus = Corpus(data, encoder, pairs)
    if mixture := corpus.mixture():
        raise InputError(mixture)
    max_length, window = defaults.lengths(settings, base, corpus, need, warnings)
    examples = Examples(corpus, max_length, window=window, context=base.context_length)
    require_something_to_learn(examples)
    _describe(examples, settings, warnings)
    require_known_tokens(corpus.vocabulary, encoder, base)
    return Weighted(corpus, max_length, data.repeats, window=window)


def _beta(corpus: Corpus, settings: TuneSettings, stored: dict[str, Any]) -> float | None:
    if not corpus.pairs:
        if settings.beta or settings.sft_weight:
            raise InputError(
                "--beta and --sft-weight are for DPO, which takes preference pairs and no --chosen-only. "
                "Leave them out."
            )
        return None
    beta = stored.get("beta") or settings.beta or defaults.BETA
    progress.note(
        f"These are preference pairs, so training is by {dpo(beta, settings.sft_weight)} "
        "(--chosen-only for the chosen answers alone)."
    )
    return beta


def require_methods_for_pairs(plan: Plan) -> None:
    """Apart from `make_plan`, since in a sweep it fails only that method's arms."""
    for method in plan.methods if plan.beta else ():
        if not takes_pairs(type(method)):
            raise InputError(
                f"{method.name} cannot run beside DPO, which has one loss for each whole pair. "
                "Choose another --method, or give --chosen-only."
            )


def _less_updated(file: ProbeFile, updates: Updates) -> ProbeFile:
    if updates.answers and file.role == "keep":
        return replace(file, reader=file.reader.filtered(updates.outdates))
    return file


def _check_split(
    trained: Examples, every_row: Examples, settings: TuneSettings, warnings: progress.Warnings
) -> None:
    require_something_to_learn(trained)
    if settings.group_by and trained.rows == every_row.rows:
        warnings.add("--group-by has no effect, since no rows are held out.")
    if settings.group_by and trained.rows < 0.8 * every_row.rows:
        warnings.add(
            f"The groups are so large that {1 - trained.rows / every_row.rows:.0%} of the rows are held "
            "out. Group by a finer column, or give --eval-learn to train on them all."
        )


def _starting_model(
    methods: list[Method], steered: bool, base: ModelSource, dtype: str, placement: Placement
) -> tuple[bool, float]:
    """Whether it can be offloaded, and the share of an fp32 copy of it that stays on the device."""
    readers = [method for method in methods if method.needs_reference]
    if steered or placement.fsdp or base.loaded or not all(method.onloads_reference for method in readers):
        return False, bool(steered or readers)
    if placement.device.type != "cpu" or not readers:
        return True, 0
    return True, 0.5 if dtype.endswith("float16") else 1


def _fit_memory(
    full: Footprint, settings: TuneSettings, usual: int, longest: int, stored: dict[str, Any]
) -> tuple[int, Footprint, int]:
    """LoRA's rank, what training will hold, and the tokens of a micro-batch."""
    placement = full.placement
    free, most = placement.free_bytes(), settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
    # Recomputing for the sake of a few long rows leaves the result as it is, and LoRA does not.
    roomy = full.recomputing(settings.gradient_checkpointing is None).fits(longest, free)
    lora = defaults.lora(settings, full, max(most, usual if roomy else longest), free)
    if stored.get("device") == placement.device.type and not settings.micro_batch_tokens:
        # Other micro-batches would round differently.
        settings = settings.model_copy(update={"micro_batch_tokens": stored.get("micro_batch_tokens")})
    return lora, *defaults.fit_micro_batch(settings, replace(full, lora=lora), longest, most, free)


def _with_rank_for(methods: list[Method], settings: TuneSettings) -> TuneSettings:
    """Some methods need LoRA, and some cannot have it."""
    if settings.lora is None and not settings.needs_lora and not all(method.takes_lora for method in methods):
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
        what = "an earlier one's prompt and chosen answer" if corpus.pairs else "an earlier one"
        warnings.add(f"{duplicates:,} of the rows of {corpus.name} repeat {what}, and so count for more.")
    if settings.system is not None and not corpus.conversations and not corpus.encoder.template:
        warnings.add("--system applies to prompts and answers, and the data has none.")
