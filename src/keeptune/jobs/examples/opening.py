"""Finding the kind of the data, and opening a ranking again."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.rows import Labelled
from keeptune.jobs.examples.images.reading import holds_images
from keeptune.jobs.examples.language import Language
from keeptune.jobs.examples.pictures import Pictures
from keeptune.jobs.examples.records import ExamplesFolder, RankResult
from keeptune.jobs.examples.subject import ExampleSettings, Subject
from keeptune.jobs.examples.texts import LabelledTexts, read_rows
from keeptune.measure.tracker import ForgettingTracker


def open_subject(data: Any, test: Any, settings: ExampleSettings, warnings: progress.Warnings) -> Subject:
    if holds_images(data):
        return Pictures(data, test, settings, warnings)
    reader, rows = read_rows(data, settings, warnings)
    tests = [] if test is None else read_rows(test, settings, warnings, strict=False)[1]
    kind = LabelledTexts if isinstance(rows[0][1].content, Labelled) else Language
    return kind(reader, rows, tests, settings, warnings)


def address(source: Any) -> str | None:
    """For a later command to find it by. Rows in memory have none."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(source)


def trackers_of(folder: ExamplesFolder, seeds: int) -> list[ForgettingTracker]:
    return [ForgettingTracker.load(folder.seeds / f"{seed}.safetensors") for seed in range(seeds)]


def reopen(
    ranking: str | os.PathLike[str], data: Any, test: Any, warnings: progress.Warnings, tested: bool = False
) -> tuple[Subject, Any, dict[str, np.ndarray]]:
    """The subject of a finished `examples rank`, where its data is, and the rows' scores."""
    folder = ExamplesFolder(ranking)
    if not folder.started:
        raise InputError(f"{ranking} is not a ranking. Give the --out folder of `keeptune examples rank`.")
    result, manifest = folder.read(RankResult), folder.manifest()
    stored = dict(manifest.settings)
    known, known_test = stored.pop("data"), stored.pop("eval")
    data, test = known if data is None else data, known_test if tested and test is None else test
    if data is None:
        raise InputError(f"{ranking} was made from rows in memory. Give the same rows again, as --data.")
    subject = open_subject(data, test, ExampleSettings.model_validate(stored), warnings)
    if subject.digest != manifest.inputs["data"]:
        raise InputError(
            f"{subject.name} is not the data that {ranking} ranked. Rank it again, or give that as --data."
        )
    for role in "model", "tokenizer":
        if role in manifest.inputs and subject.inputs.get(role) != manifest.inputs[role]:
            raise InputError(
                f"The {role} of {ranking}, {subject.model_name}, has changed. Rank the data again."
            )
    return subject, data, subject.by_row(ForgettingTracker.combine(trackers_of(folder, len(result.runs))))
