"""All that the stages of a study read, opened and checked before any of them trains."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from keeptune import progress
from keeptune.errors import KeeptuneError
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import tokenizer_digest
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.jobs.study.data import choose_sources, open_source, read_sets
from keeptune.jobs.study.model import InitialModel, check_config
from keeptune.jobs.study.plan import ArmPlan, StudyPlan
from keeptune.measure.probes import tokens_of
from keeptune.methods.observers import require_trackers
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement, launcher_wants_fsdp
from keeptune.setup import defaults
from keeptune.setup.rows import warn_of_rows

_LOGITS_AT_ONCE = 1 << 22
_TRACE_SHARE = 8  # the trace's samples are this many times smaller than the probes
# Readers, models and methods advise the flags of `tune`. A study has these in their place.
_PLAN_KEYS = {
    "--batch-size": "batch_size",
    "--column": "a data set's columns table",
    "--config": "the plan itself",
    "--encoding": "encoding",
    "--group-by": "a data set's group_by",
    "--lora": "a stage's lora",
    "--lr": "a stage's lr",
    "--max-length": "max_length",
    "--method": "a stage's method",
    "--scorer": "a stage's methods.train-attention.scorer",
    "--trust-remote-code": "not available, so give another model",
}


def with_plan_keys(message: str) -> str:
    """The message, followed by what a plan has in place of each flag that it names."""
    keys = [f"{flag} is {key}" for flag, key in _PLAN_KEYS.items() if flag in message]
    return f"{message}\nIn a study's plan, {'; '.join(keys)}." if keys else message


class PlanWarnings(progress.Warnings):
    """Every arm and seed meets the same faults, so each is given once."""

    def add(self, message: str) -> None:
        if (message := with_plan_keys(message)) not in self:
            super().add(message)


@contextmanager
def naming_plan_keys() -> Iterator[None]:
    try:
        yield
    except KeeptuneError as error:
        error.args = (with_plan_keys(str(error)),)
        raise


class StudyInputs:
    """`name` is the plan's, for messages. `tokenizers` is where the study's folder keeps trained ones."""

    def __init__(
        self,
        plan: StudyPlan,
        name: str,
        arms: Sequence[ArmPlan],
        given: Mapping[str, Source],
        tokenizers: Path | None,
        dry_run: bool,
    ) -> None:
        self.plan, self.name, self.warnings = plan, name, PlanWarnings()
        self.placement = choose_placement(plan.device, plan.precision, plan.fsdp or launcher_wants_fsdp())
        require_trackers(plan.log)
        tokenizer_data = []
        if plan.model.config is not None:
            check_config(plan.model.config, "model.config")
            tokenizer_data = plan.model.tokenizer_data or [arms[0].stages[0].data[0].name]

        # A dry run fetches a stream only for the tokenizer, or where the plan does not say how much it takes.
        portions = (portion for arm in arms for stage in arm.stages for portion in stage.data)
        whole = {one.name for one in portions if (one.size, one.tokens, one.share) == (None, None, None)}
        readers: dict[str, Reader] = {}
        self.sources: dict[str, str] = {}
        for key, source in choose_sources(plan, given, name).items():
            fetch = not dry_run or key in whole or key in tokenizer_data
            if (reader := open_source(plan.data[key], source, plan.encoding, fetch)) is None:
                self.warnings.add(f"{source} was not fetched. The figures assume that it has enough tokens.")
            else:
                readers[key] = reader
                self.sources[key] = str(source) if plan.data[key].stream_rows else reader.name

        self.model = InitialModel(plan, [readers[key] for key in tokenizer_data], tokenizers, name)
        self.encoder = self.model.encoder
        self.sets = read_sets(plan, readers, self.encoder, self.warnings)
        tests = [one.test for one in self.sets.values() if one.test]
        validations = [one.validation for one in self.sets.values() if one.validation]
        self.model.require_known(set(tokens_of(tests)).union(*(one.vocabulary for one in self.sets.values())))
        self.samples = [probe.head(max(1, plan.probe_tokens // _TRACE_SHARE)) for probe in tests]
        self.measured = frozenset().union(*(probe.digests for probe in tests + validations))
        self.identity = {
            "model": self.model.identity,
            "tokenizer": tokenizer_digest(self.encoder.tokenizer),
            "max_length": plan.max_length,
            "precision": self.placement.precision,
        }
        self.method_file = cache(self._method_file)

    def objective(self, model: Any) -> CausalLM:
        # A small vocabulary leaves room for more rows at once, and small models need that to be fast.
        tokens = max(defaults.micro_batch_tokens(self.placement), _LOGITS_AT_ONCE // self.model.vocabulary)
        fitted = CausalLM(self.placement, self.plan.micro_batch_tokens or tokens).fitted(model)
        # Blocks have no padding to save, and attention over packed rows costs their total length squared.
        return replace(fitted, packs=False)

    def _method_file(self, path: str) -> tuple[str, Corpus]:
        """A method's file, after a hash of the rows that it may train on: those that no probe holds."""
        reader = Reader(path, ReadOptions(encoding=self.plan.encoding))
        corpus = Corpus(reader, self.encoder)
        warn_of_rows(corpus.skipped(), "cannot be used", corpus.name, self.warnings)
        measured = np.fromiter(self.measured, np.uint64, len(self.measured))
        left_out = np.intersect1d(corpus.rows["digest"], measured)
        content = reader.digest() + (self.plan.encoding or "")
        return hashlib.sha256(content.encode() + left_out.tobytes()).hexdigest(), corpus
