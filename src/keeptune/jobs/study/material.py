"""All that the stages of a study draw on, opened and checked before any of them trains."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import tokenizer_digest
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.jobs.study.datasets import choose_sources, open_source, read_sets
from keeptune.jobs.study.grid import Arm
from keeptune.jobs.study.origin import Origin
from keeptune.jobs.study.schema import Portion, StudyPlan
from keeptune.jobs.study.scratch import check_config
from keeptune.jobs.study.wording import PlanWarnings
from keeptune.measure.probes import probe_key, tokens_of
from keeptune.methods.logbook import require_trackers
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement, launcher_wants_fsdp
from keeptune.setup import defaults
from keeptune.setup.checks import warn_of_rows

_BOUNDLESS = 1 << 50
_LOGITS_AT_ONCE = 1 << 22
_TRACE_SHARE = 8  # the trace's samples are this many times smaller than the probes


class Material:
    def __init__(
        self,
        plan: StudyPlan,
        name: str,
        arms: Sequence[Arm],
        given: Mapping[str, Source],
        tokenizers: Path | None,
        dry: bool,
    ) -> None:
        """A `dry` run leaves a stream unread where the plan says how much of it is taken."""
        self.plan, self.name, self.warnings = plan, name, PlanWarnings()
        self.placement = choose_placement(plan.device, plan.precision, plan.fsdp or launcher_wants_fsdp())
        require_trackers(plan.log)
        if plan.model.config is not None:
            check_config(plan.model.config, "model.config")
        sources = choose_sources(plan, given, name)
        texts = (plan.model.tokenizer_data or [arms[0].stages[0].data[0].name]) if plan.model.config else []
        portions = (portion for arm in arms for stage in arm.stages for portion in stage.data)
        whole = {one.name for one in portions if (one.size, one.tokens, one.share) == (None, None, None)}
        opened = {
            one: open_source(plan.data[one], source, plan.encoding, fetch=not dry or one in {*texts, *whole})
            for one, source in sources.items()
        }
        readers = {one: reader for one, reader in opened.items() if reader is not None}
        for one in opened.keys() - readers.keys():
            self.warnings.add(
                f"{sources[one]} was not fetched. The figures assume that it has enough tokens."
            )
        self.sources = {
            one: str(sources[one]) if plan.data[one].stream_rows else reader.name
            for one, reader in readers.items()
        }
        self.origin = Origin(plan, [readers[one] for one in texts], tokenizers, name)
        self.encoder = self.origin.encoder
        self.sets = read_sets(plan, readers, self.encoder, self.warnings)
        self.probes = [one.test for one in self.sets.values() if one.test]
        self.samples = [probe.head(max(1, plan.probe_tokens // _TRACE_SHARE)) for probe in self.probes]
        validation = [one.validation for one in self.sets.values() if one.validation]
        self.origin.require_known(
            {token for one in self.sets.values() for token in one.vocabulary}.union(tokens_of(self.probes))
        )
        self.measured = frozenset().union(*(probe.digests for probe in self.probes + validation))
        self.identity = {
            "model": self.origin.identity,
            "tokenizer": tokenizer_digest(self.encoder.tokenizer),
            "max_length": plan.max_length,
            "precision": self.placement.precision,
        }
        self.method_file = cache(self._method_file)
        self.validation_key = cache(self._validation_key)

    def blocks_in(self, portion: Portion) -> int:
        return len(self.sets[portion.name].blocks or ()) if portion.name in self.sets else _BOUNDLESS

    def identity_of(self, name: str) -> str:
        return self.sets[name].identity if name in self.sets else name

    def objective(self, model: Any) -> CausalLM:
        # A small vocabulary leaves room for more rows at once, and small models need that to be fast.
        tokens = max(defaults.micro_batch_tokens(self.placement), _LOGITS_AT_ONCE // self.origin.vocabulary)
        fitted = CausalLM(self.placement, self.plan.micro_batch_tokens or tokens).fitted(model)
        # Blocks have no padding to save, and attention over packed rows costs their total length squared.
        return replace(fitted, packs=False)

    def _validation_key(self, name: str) -> str:
        probe = self.sets[name].validation if name in self.sets else None
        return probe_key(probe) if probe else name

    def _method_file(self, path: str) -> tuple[str, Corpus]:
        """With a hash of its part in the training, which leaves out the rows that a probe holds."""
        reader = Reader(path, ReadOptions(encoding=self.plan.encoding))
        corpus = Corpus(reader, self.encoder)
        warn_of_rows(corpus.skipped(), "cannot be used", corpus.name, self.warnings)
        measured = np.fromiter(self.measured, np.uint64, len(self.measured))
        left_out = np.intersect1d(corpus.rows["digest"], measured)
        content = reader.digest() + (self.plan.encoding or "")
        return hashlib.sha256(content.encode() + left_out.tobytes()).hexdigest(), corpus
