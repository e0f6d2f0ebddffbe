"""`keeptune examples rank`: train, count each row's forgetting events, and rank the rows."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.jobs.examples.findings import examples_csv, summarise
from keeptune.jobs.examples.opening import address, open_subject, trackers_of
from keeptune.jobs.examples.records import ExamplesFolder, Outcome, RankResult
from keeptune.jobs.examples.report import render_ranking
from keeptune.jobs.examples.subject import ExampleSettings, Subject
from keeptune.measure.tracker import PooledTracker
from keeptune.methods import find_method
from keeptune.models.objectives import Prediction
from keeptune.reporting import formats
from keeptune.runs.atomic import remove, replacing, write_text
from keeptune.runs.folder import read_record
from keeptune.runs.records import Manifest
from keeptune.setup.run import guarded, versions
from keeptune.setup.settings import FREE_TO_CHANGE, Config, build, read_config, validate
from keeptune.train.method import Method

# The full recipes of Toneva et al.
_MNIST: dict[str, Any] = {"epochs": 200, "seeds": 5, "recipe": "mnist"}
_PRESETS: dict[str, dict[str, Any]] = {
    "mnist": _MNIST,
    "permuted-mnist": _MNIST | {"permute": True},
    "cifar10": _MNIST | {"model": "resnet18", "recipe": "cifar10", "batch_size": 128, "augment": True},
}


def rank(
    data: Any,
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    method: str | None = None,
    eval: Any = None,
    epochs: int | None = None,
    seeds: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    max_length: int | None = None,
    preset: str | None = None,
    text: bool | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    config: Config = None,
) -> RankResult:
    """Write examples.csv and a report to `out`. Called again, it resumes, or adds the seeds that are new."""
    model = None if model is None else os.fspath(model)
    given = {
        key: value
        for key, value in locals().items()
        if key in ExampleSettings.model_fields and value is not None
    }
    with guarded(), processes.together():
        if preset is not None and preset not in _PRESETS:
            raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(_PRESETS)}.")
        usual = {
            key: value
            for key, value in _PRESETS.get(preset or "", {}).items()
            if key not in read_config(config)
        }
        settings, folder, warnings = (
            build(ExampleSettings, config, usual | given),
            ExamplesFolder(out),
            progress.Warnings(),
        )
        (name,) = settings.method
        for other in settings.methods.keys() - {name}:
            raise InputError(f"[methods.{other}] is given, but not used. Add --method {other}, or remove it.")
        kind = find_method(name)
        own = validate(kind.Settings, settings.methods.get(name, {}), config, f"methods.{name}.")
        folder.require_ours_or_empty()
        subject = open_subject(data, eval, settings, warnings)
        if name != "plain":
            warnings.add("Skipped rows are seen less often, so fewer of their forgetting events are counted.")
        manifest = Manifest(
            command="examples rank",
            requested=settings.model_dump(
                mode="json", exclude={*FREE_TO_CHANGE, "seeds"}, exclude_defaults=True
            ),
            settings=settings.model_dump(mode="json")
            | {"data": address(data), "eval": address(eval)}
            | ({"model": address(settings.model)} if "model" in subject.inputs else {}),
            inputs={"data": subject.digest} | subject.inputs,
            versions=versions(),
        )
        with folder.claimed(manifest):
            count = settings.seeds
            while "seeds" not in settings.model_fields_set and (folder.seeds / f"{count}.json").exists():
                count += 1
            runs = [_seed(subject, seed, kind(own), folder) for seed in range(count)]
            trackers = trackers_of(folder, count)
            guesses = load_file(folder.seeds / "guesses.safetensors")["guesses"] if subject.classes else None
            result, scores = summarise(subject, trackers, runs, guesses, warnings)
            write_text(folder.table, examples_csv(subject, scores, guesses))
            folder.store(result, render_ranking(result, text=settings.text))
            return result


def _seed(subject: Subject, seed: int, method: Method, folder: ExamplesFolder) -> Outcome:
    record, checkpoint = folder.seeds / f"{seed}.json", folder.seeds / f"{seed}.checkpoint.safetensors"
    if not record.exists():
        folder.seeds.mkdir(exist_ok=True)
        progress.note(
            f"Seed {seed}: {formats.count(subject.epochs, 'epoch')} of {subject.model_name} "
            f"on {len(subject):,} rows."
        )
        model, counting, rows = subject.start(seed), _Counting(subject), np.arange(len(subject))
        outcome = subject.train(model, rows, seed, lambda _: [method, counting], checkpoint)
        processes.on_first(counting.tracker.save)(folder.seeds / f"{seed}.safetensors")
        if seed == 0 and subject.classes:
            _save_guesses(subject.guesses(model, rows, seed), folder)
        write_text(record, outcome.model_dump_json())
        remove(checkpoint)
    return read_record(record, Outcome)


@processes.on_first
def _save_guesses(guesses: Tensor, folder: ExamplesFolder) -> None:
    with replacing(folder.seeds / "guesses.safetensors") as partial:
        save_file({"guesses": guesses}, partial)


class _Counting(Method):
    name = "tracker"

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject, self.tracker = subject, PooledTracker(subject.slots)

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        self.tracker.update(
            self._subject.slots_of(batch), prediction.logits, batch.targets[batch.weights != 0]
        )
        return prediction.losses

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        self.tracker.pool()

    def state(self) -> dict[str, Tensor]:
        return self.tracker.state_dict()

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.tracker.load_state_dict(state)
