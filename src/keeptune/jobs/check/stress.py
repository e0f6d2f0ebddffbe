"""`check --stress`: how much of what was learned survives a short run of plain training on other data.

A loss just after tuning is a poor guide to what later training leaves (Feng et al., arXiv 2605.12705),
so this trains a copy and looks.
"""

from dataclasses import dataclass
from typing import Any

import torch

from keeptune import progress
from keeptune.errors import InputError, RunError
from keeptune.inputs.corpus import Corpus, hold_out
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import Batches, Examples
from keeptune.inputs.reader import Reader, Source
from keeptune.jobs.check.settings import ComparisonSettings
from keeptune.measure.probes import Probe, held_out_probe
from keeptune.measure.scoring import Scores, pair
from keeptune.measure.statistics import summarise, survival
from keeptune.models import adapters
from keeptune.models.objectives import TokenObjective
from keeptune.models.source import ModelSource
from keeptune.reporting.formats import count
from keeptune.runs.records import ItemScore, ProbeResult, RunData, Stress, Training
from keeptune.setup import defaults
from keeptune.setup.measurement import Measurement, finite_scores
from keeptune.setup.rows import require_known_tokens, require_something_to_learn, warn_of_file, warn_of_rows
from keeptune.setup.settings import TuneSettings
from keeptune.setup.sources import HELD_OUT, ProbeFile, open_other
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Stage, prepare_stage

_STEPS = 30


def open_stress(source: Source | None, files: list[ProbeFile], settings: ComparisonSettings) -> Reader | None:
    if source is None:
        if given := [key for key, value in settings if key.startswith("stress_") and value is not None]:
            name = "--stress-steps" if given[0] == "stress_steps" else f"{given[0]} in the config"
            raise InputError(f"{name} has no stress run to set. Give --stress FILE, or remove it.")
        return None
    if settings.four_bit:
        raise InputError(
            "--stress trains a copy of the model, which --4bit cannot. Leave out one of the two."
        )
    if not any(file.role == "learn" for file in files):
        raise InputError(
            "--stress shows how much of what was learned survives, and nothing says what that was. "
            "Give --eval-learn FILE, with rows like those that the model was tuned on."
        )
    return open_other(source, settings)


@dataclass(frozen=True)
class StressScores:
    """The scores of the trained copy, which is then freed."""

    training: Training
    held_out: ProbeResult | None
    probes: list[Probe]
    scores: Scores

    def added_to(self, run: RunData, tuned: Scores, encoder: Encoder) -> RunData:
        later = iter(pair(self.probes, tuned, self.scores, encoder, text=False))

        def extended(item: ItemScore) -> ItemScore:
            again = next(later)
            update = {"loss_stressed": again.loss_after, "right_stressed": again.right_after}
            return item.model_copy(update=update)

        items = [extended(item) if item.probe in self.scores else item for item in run.items]
        probes = {name: survival([item for item in items if item.probe == name]) for name in self.scores}
        stress = Stress(training=self.training, held_out=self.held_out, probes=probes)
        result = run.result.model_copy(update={"stress": stress})
        return run.model_copy(update={"result": result, "items": items})


class StressRun:
    """Making one reads and checks the rows and settles every choice. No weights are read until `run`."""

    def __init__(
        self,
        reader: Reader,
        tuned: ModelSource,
        measurement: Measurement,
        objective: TokenObjective,
        settings: ComparisonSettings,
        probe_tokens: int,
        warnings: progress.Warnings,
    ) -> None:
        _require_trainable(tuned)
        self._tuned, self._objective, self._warnings = tuned, objective, warnings
        self._probes = [probe for probe in measurement.probes if probe.role == "learn"]
        corpus, placement = Corpus(reader, measurement.encoder), objective.placement
        require_known_tokens(corpus.vocabulary, corpus.encoder, tuned)
        length = defaults.max_length(settings.max_length, tuned, placement, corpus)
        self._examples, self._held = _split(corpus, length, measurement.probes, probe_tokens, warnings)

        tokens = max(objective.micro_batch_tokens, length)
        asked = TuneSettings.model_validate({"lora": settings.stress_lora})
        full = defaults.footprint(asked, tuned, placement, teachers=0)
        self._lora = defaults.lora(asked, full, tokens, placement.free_bytes(), flag="stress_lora =")
        self._lr = settings.stress_lr or defaults.learning_rate(tuned, self._lora)
        self._batch_size = settings.stress_batch_size or defaults.batch_size(self._examples, placement)
        self._steps, self._seed = settings.stress_steps or _STEPS, settings.stress_seed or 0

    def resolved(self) -> dict[str, Any]:
        return {
            "stress_steps": self._steps,
            "stress_batch_size": self._batch_size,
            "stress_lr": self._lr,
            "stress_lora": self._lora,
            "stress_seed": self._seed,
        }

    def run(self) -> StressScores:
        placement, examples, held = self._objective.placement, self._examples, self._held
        # Weights about to be trained whole must not pass through bf16 on the way.
        model = self._tuned.load(placement, None if self._lora else torch.float32, merge=True)
        objective = self._objective.fitted(model)
        before = finite_scores(model, objective, held, "the tuned model")
        model = adapters.trainable(model, self._lora, self._seed)
        trained = f"LoRA of rank {self._lora}" if self._lora else "all weights"
        progress.note(
            f"Stressing a copy of the tuned model: {count(self._steps, 'step')} of "
            f"{count(self._batch_size, 'row')} at learning rate {self._lr:g}, training {trained}."
        )
        stage = Stage(self._steps, self._seed, objective, Batches(examples, self._batch_size, self._seed))
        model, stage = prepare_stage(model, stage, [])
        try:
            log = train(model, stage, stage.methods, Optimisation(self._lr))
            after = finite_scores(model, objective, held, "the stressed copy")
            scores = finite_scores(model, objective, self._probes, "the stressed copy")
        except RunError as error:
            raise RunError(
                f"The stress run's loss is not finite. Lower stress_lr in --config (now {self._lr:g})."
            ) from error

        items = pair(held, before, after, examples.corpus.encoder, text=False)
        training = Training(
            data=examples.corpus.name,
            methods=["plain"],
            lora=self._lora,
            steps=len(log),
            batch_size=self._batch_size,
            max_length=examples.max_length,
            lr=self._lr,
            seed=self._seed,
            rows=examples.rows,
            tokens=sum(step.tokens for step in log),
            seconds=sum(step.seconds for step in log),
            device=placement.device.type,
            precision=placement.precision,
        )
        held_out = summarise(items, "learn") if items else None
        if held_out and not held_out.improved:
            self._warnings.add(
                f"The stress run did not measurably learn {training.data}, and a run that learns nothing "
                "may erase nothing. Raise --stress-steps, change stress_lr in --config, or give other data."
            )
        return StressScores(training, held_out, self._probes, scores)


def _require_trainable(tuned: ModelSource) -> None:
    config = getattr(tuned.loaded, "active_peft_config", None)
    if (tuned.adapter or {}).get("num_virtual_tokens") or (config and config.is_prompt_learning):
        raise InputError(f"The adapter {tuned.name} is a prompt, which cannot be merged. Leave out --stress.")
    if tuned.stored_dtype.startswith("quantised"):
        raise InputError(f"--stress cannot train {tuned.name}, which is quantised. Give it unquantised.")


def _split(
    corpus: Corpus, length: int, probes: list[Probe], probe_tokens: int, warnings: progress.Warnings
) -> tuple[Examples, list[Probe]]:
    """The rows to train on, and a probe of held-out ones if any can be spared. None is in `probes`."""
    everything = Examples(corpus, length)
    require_something_to_learn(everything)
    progress.note(f"Stress data {corpus.name}: {corpus.detected}; {count(everything.rows, 'row')}.")
    warn_of_file(corpus, everything.skipped(), "cannot be used", warnings)
    warn_of_rows(everything.truncated(), "had to be cut", corpus.name, warnings)

    measured = frozenset[int]().union(*(probe.digests for probe in probes))
    usable = Examples(corpus, length, measured)
    if not usable:
        raise InputError(
            f"Every usable row of {corpus.name} is in a probe, and those are never trained on. "
            "Give --stress other rows."
        )
    if shared := everything.rows - usable.rows:
        warnings.add(f"The stress run leaves out {shared:,} of the rows of {corpus.name}: a probe has them.")
    held = hold_out(corpus, length, probe_tokens)
    rows = [row for row in held.rows if int(corpus.rows[row]["digest"]) not in measured]
    if rows and (rest := Examples(corpus, length, measured | held.groups)):
        return rest, [held_out_probe(HELD_OUT, corpus, rows, length, probe_tokens)]
    warnings.add(
        f"{corpus.name} has too few different rows to hold any out, so what the stress run learns is not "
        "measured. Give --stress more rows."
    )
    return usable, []
