"""`keeptune examples rank`: train, count each row's forgetting events, and rank the rows."""

import copy
import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.jobs.examples.experiment import ExampleSettings, Experiment
from keeptune.jobs.examples.images import holds_images
from keeptune.jobs.examples.records import ExamplesFolder, Exhibit, Outcome, RankResult
from keeptune.jobs.examples.report import render_ranking
from keeptune.jobs.examples.texts import LanguageExperiment, open_texts
from keeptune.jobs.examples.vision import ImageExperiment
from keeptune.measure.tracker import ForgettingTracker, PooledTracker, Scores
from keeptune.methods import find_method
from keeptune.models.objectives import Prediction
from keeptune.reporting.formats import count
from keeptune.reporting.report import to_csv
from keeptune.runs.atomic import replacing, write_text
from keeptune.runs.paths import Paths
from keeptune.setup.run import guarded, open_run, run_once
from keeptune.setup.settings import FREE_TO_CHANGE, Config, build, configured, read_config
from keeptune.train.method import Method

# The full recipes of Toneva et al.
_MNIST: dict[str, Any] = {"epochs": 200, "seeds": 5, "recipe": "mnist"}
_PRESETS: dict[str, dict[str, Any]] = {
    "mnist": _MNIST,
    "permuted-mnist": _MNIST | {"permute": True},
    "cifar10": _MNIST | {"model": "resnet18", "recipe": "cifar10", "batch_size": 128, "augment": True},
}
_EXHIBITS, _POINTS = 24, 2000  # rows in a gallery, and in the data map
_PREDICTIONS = "guesses.safetensors"  # of the first seed's final model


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
    given = {key: value for key, value in locals().items() if value is not None}
    with guarded(), processes.together():
        if preset is not None and preset not in _PRESETS:
            raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(_PRESETS)}.")
        in_config = read_config(config)
        of_preset = {key: one for key, one in _PRESETS.get(preset or "", {}).items() if key not in in_config}
        settings = build(ExampleSettings, config, of_preset | given)
        (name,) = settings.method
        for other in settings.methods.keys() - {name}:
            raise InputError(f"[methods.{other}] is given, but not used. Add --method {other}, or remove it.")
        chosen = configured(find_method(name), settings.methods.get(name), config)
        folder, warnings = ExamplesFolder(out), progress.Warnings()
        folder.require_ours_or_empty()
        experiment = open_experiment(data, eval, settings, warnings)
        if name != "plain":
            warnings.add("Skipped rows are seen less often, so fewer of their forgetting events are counted.")
        requested = settings.model_dump(
            mode="json", exclude={*FREE_TO_CHANGE, "seeds"}, exclude_defaults=True
        )
        # `prune` and `alternate` find the inputs again by these paths, so they are stored whole.
        resolved = settings.model_dump(mode="json") | {"data": _address(data), "eval": _address(eval)}
        resolved |= {"model": _address(settings.model)} if "model" in experiment.inputs else {}
        inputs = {"data": experiment.digest} | experiment.inputs | folder.comparable(experiment.newer_inputs)
        with open_run(folder, "examples rank", requested, resolved, inputs, Paths([])):
            total = settings.seeds
            while "seeds" not in settings.model_fields_set and (folder.seeds / f"{total}.json").exists():
                total += 1
            runs = [_train_seed(experiment, seed, copy.copy(chosen), folder) for seed in range(total)]
            predicted = load_file(folder.seeds / _PREDICTIONS)["guesses"] if experiment.classes else None
            result, scores = _summarise(experiment, _trackers(folder, total), runs, predicted, warnings)
            write_text(folder.table, _table(experiment, scores, predicted))
            folder.store(result, render_ranking(result, text=settings.text))
            return result


def _train_seed(experiment: Experiment, seed: int, method: Method, folder: ExamplesFolder) -> Outcome:
    checkpoint, rows = folder.seeds / f"{seed}.checkpoint.safetensors", np.arange(len(experiment))

    def train() -> Outcome:
        epochs = count(experiment.epochs, "epoch")
        progress.note(f"Seed {seed}: {epochs} of {experiment.model_name} on {len(rows):,} rows.")
        model, tracking = experiment.seeded_model(seed, checkpoint), _Tracking(experiment)
        outcome = experiment.train(model, rows, seed, [method, tracking], checkpoint)
        processes.on_first(tracking.tracker.save)(folder.seeds / f"{seed}.safetensors")
        if seed == 0 and experiment.classes:
            _save_predictions(experiment.predictions(model, rows, seed), folder)
        return outcome

    return run_once(folder.seeds / f"{seed}.json", Outcome, train, [checkpoint])


@processes.on_first
def _save_predictions(predicted: Tensor, folder: ExamplesFolder) -> None:
    with replacing(folder.seeds / _PREDICTIONS) as partial:
        save_file({"guesses": predicted}, partial)


class _Tracking(Method):
    name = "tracker"

    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self._experiment, self.tracker = experiment, PooledTracker(experiment.slots)

    def scale_losses(self, step: int, batch: Batch, prediction: Prediction) -> Tensor:
        targets = batch.targets[batch.weights != 0]
        self.tracker.update(self._experiment.slots_of(batch), prediction.logits, targets)
        return prediction.losses

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        self.tracker.pool()

    def state(self) -> dict[str, Tensor]:
        return self.tracker.state_dict()

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.tracker.load_state_dict(state)


def open_experiment(
    data: Any, test: Any, settings: ExampleSettings, warnings: progress.Warnings
) -> Experiment:
    return (ImageExperiment if holds_images(data) else open_texts)(data, test, settings, warnings)


def _address(source: Any) -> str | None:
    """Where a later command can find it. Rows in memory have no address."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(source)


def _trackers(folder: ExamplesFolder, seeds: int) -> list[ForgettingTracker]:
    return [ForgettingTracker.load(folder.seeds / f"{seed}.safetensors") for seed in range(seeds)]


def reopen_ranking(
    ranking: str | os.PathLike[str], data: Any, test: Any, warnings: progress.Warnings, tested: bool = False
) -> tuple[Experiment, Any, dict[str, np.ndarray]]:
    """The experiment of a finished `examples rank`, its data, and the rows' scores."""
    folder = ExamplesFolder(ranking)
    if not folder.started:
        raise InputError(f"{ranking} is not a ranking. Give the --out folder of `keeptune examples rank`.")
    result, manifest = folder.read(RankResult), folder.manifest()
    stored = dict(manifest.settings)
    known, known_test = stored.pop("data"), stored.pop("eval")
    data, test = known if data is None else data, known_test if tested and test is None else test
    if data is None:
        raise InputError(f"{ranking} was made from rows in memory. Give the same rows again, as --data.")
    experiment = open_experiment(data, test, ExampleSettings.model_validate(stored), warnings)
    if experiment.digest != manifest.inputs["data"]:
        raise InputError(
            f"{experiment.name} is not the data that {ranking} ranked. Rank it again, or give that as --data."
        )
    for role in "model", "tokenizer":
        if role in manifest.inputs and experiment.inputs.get(role) != manifest.inputs[role]:
            raise InputError(
                f"The {role} of {ranking}, {experiment.model_name}, has changed. Rank the data again."
            )
    return experiment, data, experiment.by_row(ForgettingTracker.combine(_trackers(folder, len(result.runs))))


def _summarise(
    experiment: Experiment,
    trackers: Sequence[ForgettingTracker],
    runs: list[Outcome],
    predicted: Tensor | None,
    warnings: progress.Warnings,
) -> tuple[RankResult, Scores]:
    by_slot = ForgettingTracker.combine(trackers)
    scores = experiment.by_row(by_slot)
    # The area under the margin (Pleiss et al., arXiv 2001.10528): other rows pull against a wrong label.
    scores = scores | {"suspicion": -scores["aum"]}
    events, never = scores["forgetting_events"], scores["never_learned"]
    if never.mean() > 0.5:
        warnings.add("Most rows were never learned, so the ranking says little. Raise --epochs or --lr.")
    random_order = np.random.default_rng(0).permutation(len(experiment))

    def gallery(rows: np.ndarray) -> list[Exhibit]:
        exhibits = []
        for row in rows[:_EXHIBITS].tolist():
            fields = {
                name: column[row].item() for name, column in scores.items() if name in Exhibit.model_fields
            }
            fields |= experiment.preview(row) if experiment.settings.text else {}
            exhibits.append(Exhibit(**fields, **_identity(experiment, row, predicted)))
        return exhibits

    def highest(values: np.ndarray) -> np.ndarray:
        """The rows with a value above zero, the highest first."""
        order = random_order[np.argsort(-values[random_order], kind="stable")]
        return order[values[order] > 0]

    def point(row: int) -> tuple[float, float, int]:
        variability, confidence = (round(float(scores[one][row]), 4) for one in ("variability", "confidence"))
        return variability, confidence, int(events[row])

    tokens = []
    if isinstance(experiment, LanguageExperiment) and experiment.settings.text:
        tokens = experiment.forgotten_tokens(by_slot["forgetting_events"])
    result = RankResult(
        kind=experiment.kind,
        data=experiment.name,
        model=experiment.model_name,
        method=experiment.settings.method[0],
        epochs=experiment.epochs,
        rows=len(experiment),
        classes=experiment.class_sizes(np.arange(len(experiment))),
        runs=runs,
        unforgettable=[
            experiment.by_row(ForgettingTracker.combine(trackers[:seeds]))["unforgettable"].mean()
            for seeds in range(1, len(trackers) + 1)
        ],
        never_learned=int(never.sum()),
        histogram=np.bincount(events[~never]).tolist(),
        data_map=[point(row) for row in random_order[:_POINTS]],
        agreement=_agreement([experiment.by_row(one.scores())["forgetting_score"] for one in trackers]),
        galleries={
            "unforgettable": gallery(random_order[scores["unforgettable"][random_order]]),
            "most forgotten": gallery(highest(events)),
            "likely mislabelled": gallery(highest(scores["suspicion"])),
        },
        tokens=tokens,
        warnings=warnings,
    )
    return result, scores


def _table(experiment: Experiment, scores: Scores, predicted: Tensor | None) -> str:
    columns = [column.tolist() for column in scores.values()]
    quoted = experiment.kind != "images" and experiment.settings.text

    def cells(row: int) -> list[object]:
        text = [" ".join(experiment.preview(row)["text"].split())] if quoted else []
        figures = (column[row] for column in columns)
        return [*map(_cell, [*_identity(experiment, row, predicted).values(), *figures]), *text]

    headings = [*_identity(experiment, 0, predicted), *scores, *(["text"] if quoted else [])]
    return to_csv(headings, map(cells, range(len(experiment))))


def _identity(experiment: Experiment, row: int, predicted: Tensor | None) -> dict[str, Any]:
    identity = {"row": int(experiment.positions[row]), "place": experiment.places[row]}
    if predicted is None:
        return identity | {"label": None, "predicted": None}
    label, guess = (experiment.classes[int(one[row])] for one in (experiment.targets, predicted))
    return identity | {"label": label, "predicted": guess}


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return None if np.isnan(value) else Decimal(f"{value:.6g}")
    return int(value) if isinstance(value, bool) else value


def _agreement(scores: Sequence[np.ndarray]) -> list[list[float | None]]:
    return [
        [float(np.corrcoef(one, other)[0, 1]) if one.std() and other.std() else None for other in scores]
        for one in scores
    ]
