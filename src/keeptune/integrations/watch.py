"""What is measured in one call of a trainer's `train`, settled before its first step."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Text
from keeptune.integrations.rows import Rows, batches_per_step
from keeptune.integrations.starting_model import trained_weights
from keeptune.jobs.tune.probes import without_trained
from keeptune.measure.probes import Item, LongContext, Probe, builtin_probes, tokens_of
from keeptune.models.dpo import DPO
from keeptune.models.modes import inner_model
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import Placement, choose_placement
from keeptune.models.source import ModelSource
from keeptune.runs.records import Manifest, RunData, StepLog, Training
from keeptune.setup import defaults
from keeptune.setup.measurement import Curve, Measurement, ModelOutputs
from keeptune.setup.rows import read_probes, require_known_tokens
from keeptune.setup.run import versions
from keeptune.setup.settings import CheckSettings
from keeptune.setup.sources import ProbeFile, Prompts
from keeptune.train.method import Method

_COMPARED_ROWS = 50_000  # each is read through the trainer's collator, which takes time
_FRAMING = 2  # tokens that may stand before a long row's words


@dataclass(frozen=True)
class Request:
    """What the user asked to have measured."""

    settings: CheckSettings
    files: list[ProbeFile]
    prompts: Prompts | None


class Watch:
    def __init__(
        self,
        request: Request,
        source: ModelSource,
        args: Any,
        steps: int,
        loader: Any,
        eval_loaders: Mapping[str, Any],
        probe_tokens: int | None,
        deep: bool,
    ) -> None:
        """With `deep`, keep probes leave out training rows, and score documents at their real positions."""
        settings, model = request.settings, source.loaded
        self.source, self.args, self.steps = source, args, steps
        self.warnings = progress.Warnings()
        self.encoder = Encoder(source.tokenizer, settings.system, settings.prompt_separator)
        self.rows = Rows(loader, "train_dataset")
        self.batch_size: int = args.train_batch_size * batches_per_step(args)
        self.tokens_per_step = max(1, round(min(self.batch_size, len(self.rows)) * self.rows.tokens_per_row))

        placement = _placement(settings, args, model)
        micro_batch_tokens = settings.micro_batch_tokens or defaults.micro_batch_tokens(placement)
        # The trainer computes its own loss. Here the objective only tells methods that the rows are pairs.
        self.objective = (DPO if self.rows.paired else CausalLM)(placement, micro_batch_tokens).fitted(model)
        usual = defaults.max_length(settings.max_length, source, placement)
        self.max_length = settings.max_length or min(max(usual, self.rows.longest), source.context_length)
        if probe_tokens is None:
            probe_tokens = defaults.probe_tokens(steps * self.tokens_per_step, self.max_length)
        self.probe_tokens = probe_tokens
        self.probes = self._probes(request.files, eval_loaders, deep)
        require_known_tokens(tokens_of(self.probes), self.encoder, source)
        self.measurement = Measurement(
            self.probes,
            self.encoder,
            settings,
            source.context_length,
            prompts=request.prompts,
            taught=self.rows.sample[:: 1 + self.rows.paired],
        )
        self.curve = Curve(self.probes, self.objective, steps, probe_tokens)

    def digest(self) -> str:
        """Of all that the starting model's stored scores and answers depend on, beside the model."""
        rows: list[Any] = [(probe.name, probe.role, probe.items) for probe in self.probes]
        asked: object = self.measurement.questions
        if "strftime_now" in str(self.source.tokenizer.chat_template):
            # The template writes the date into every prompt, and a run may be resumed the next day.
            rows = [(probe.name, probe.role, _targets(probe)) for probe in self.probes]
            asked = self.measurement.prompts and self.measurement.prompts.digest()
        free = {"budget", "strict", "probe_tokens", "method", "methods"}
        settings = {
            key: value for key, value in self.measurement.settings.identity().items() if key not in free
        }
        return hashlib.sha256(repr([rows, asked, settings]).encode()).hexdigest()

    def manifest(self, command: str, identity: dict[str, str], methods: Sequence[Method]) -> Manifest:
        settings = self.measurement.settings
        chosen = self._training(methods, []).model_dump(
            include={"lora", "batch_size", "lr", "seed", "device"}
        )
        chosen |= {
            "steps": self.steps,
            "max_length": self.max_length,
            "probe_tokens": self.probe_tokens,
            "precision": self.objective.placement.precision,
            "methods": {method.name: method.settings.model_dump(mode="json") for method in methods},
        }
        return Manifest(
            command=command,
            requested=settings.identity(),
            settings=settings.model_dump(mode="json") | chosen,
            inputs={name: digest for name, digest in identity.items() if name != "methods"},
            versions=versions(),
        )

    def run_data(self, before: ModelOutputs, log: list[StepLog], methods: Sequence[Method]) -> RunData:
        """Measure the model as it is now."""
        after = self.measurement.read(self.source.loaded, self.objective, "the tuned model")
        run_data = self.measurement.run_data(
            before,
            after,
            [],
            self._training(methods, log),
            command="tune",
            base=self.source.address,
            tuned=str(Path(self.args.output_dir).absolute()),
            warnings=self.warnings,
        )
        known = [entry for entry in log if math.isfinite(entry.loss)]
        return run_data.model_copy(update={"log": known, "curve": self.curve.points(before, after, len(log))})

    def _training(self, methods: Sequence[Method], log: list[StepLog]) -> Training:
        args, model = self.args, self.source.loaded
        adapted = inner_model(model) is not model
        return Training(
            data="the trainer's train_dataset",
            methods=[method.name for method in methods] or ["plain"],
            lora=getattr(model.active_peft_config, "r", 0) if adapted else 0,
            steps=len(log),
            batch_size=self.batch_size,
            max_length=self.rows.longest,
            lr=args.learning_rate,
            beta=getattr(args, "beta", None) if self.rows.paired else None,
            sft_weight=_sft_weight(args) if self.rows.paired else 0.0,
            seed=args.seed,
            rows=len(log) * self.batch_size if self.rows.streamed else len(self.rows),
            tokens=sum(step.tokens for step in log),
            seconds=math.fsum(step.seconds for step in log),
            device=model.device.type,
            precision="fp16" if args.fp16 else "bf16" if _trains_in_bf16(args, model) else "fp32",
        )

    def _probes(self, files: list[ProbeFile], eval_loaders: Mapping[str, Any], deep: bool) -> list[Probe]:
        tokens = self.probe_tokens
        if not tokens:
            if files:
                self.warnings.add("probe_tokens=0 turns measuring off, so the probe files are not read.")
            return []
        for name in eval_loaders.keys() & {file.name for file in files}:
            raise InputError(
                f"The probe name {name} is taken by the trainer's eval_dataset. "
                "Name the file, as in eval_keep={'NAME': FILE}."
            )
        probes = [
            Rows(loader, "eval_dataset").probe(name, self.encoder, self.max_length, tokens)
            for name, loader in eval_loaders.items()
        ]
        long_context = LongContext(self.encoder, self.max_length, tokens, self.source.context_length)
        read = read_probes(
            files, self.encoder, self.max_length, tokens, self.warnings, pairs=self.rows.paired
        )
        if deep:
            read = [long_context.extended(self._untrained(one)) for one in read]
        probes += read
        if not any(probe.role == "learn" for probe in probes):
            self.warnings.add(
                "Learning is not measured, and a model that learns nothing forgets nothing. "
                "Give eval_learn= rows like the training rows, which are not among them."
            )
        return probes + builtin_probes(self.encoder, self.source.context_length, tokens)

    def _untrained(self, probe: Probe) -> Probe:
        rest = without_trained(probe, self._is_trained)
        if shared := len(probe.items) - len(rest.items) * (rest.unmeasured < 1):
            self.warnings.add(
                f"{shared:,} of the rows of the probe {probe.name} are trained on, and do not count."
            )
        return rest

    def _is_trained(self, item: Item) -> bool:
        if item.parts:
            return self._key(item.parts[0].ids) in self._trained
        assert isinstance(item.content, Text)
        return self._key(self.encoder.texts([item.content.text])[0]) in self._trained

    @cached_property
    def _trained(self) -> set[int]:
        return {self._key(sequence.ids) for sequence in self.rows.spread(_COMPARED_ROWS)}

    def _key(self, ids: list[int]) -> int:
        """By its words, since a trainer may begin and end a row with other tokens than a probe does."""
        words = [token for token in ids[: self.max_length] if token not in self.encoder.control]
        return hash(self.encoder.decode(words[: self.max_length - _FRAMING]).strip())


def _targets(probe: Probe) -> list[list[int]]:
    return [list(compress(one.ids, one.trained)) for item in probe.items for one in item.sequences]


def _sft_weight(args: Any) -> float:
    kinds = getattr(args, "loss_type", [])
    return (args.loss_weights or [1.0] * len(kinds))[kinds.index("sft")] if "sft" in kinds else 0.0


def _trains_in_bf16(args: Any, model: Any) -> bool:
    return args.bf16 or any(weight.dtype == torch.bfloat16 for weight in trained_weights(model).values())


def _placement(settings: CheckSettings, args: Any, model: Any) -> Placement:
    """keeptune's own passes never autocast to fp16: a measurement has no scaler to catch an overflow."""
    if settings.precision:
        return Placement(model.device, settings.precision)
    if args.fp16 and model.device.type == "cuda":
        return Placement(model.device, choose_placement("cuda").precision)
    return Placement(model.device, "bf16" if _trains_in_bf16(args, model) else "fp32")
