"""`keeptune examples prune`: the data without its least forgotten rows, in the form that it came in."""

import gzip
import json
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pyarrow.parquet as pq
from openpyxl.utils import get_column_letter

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.files.streams import Encodings
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Row
from keeptune.jobs.examples.experiment import Experiment
from keeptune.jobs.examples.images import (
    idx_files,
    idx_labels,
    is_idx_images,
    read_arrays,
    read_idx,
    write_idx,
)
from keeptune.jobs.examples.rank import reopen_ranking
from keeptune.jobs.examples.records import PruneResult, Retraining
from keeptune.jobs.examples.texts import TextExperiment
from keeptune.jobs.examples.vision import ImageExperiment
from keeptune.processes import on_first
from keeptune.reporting import formats
from keeptune.runs.atomic import replacing
from keeptune.setup.run import guarded


def prune(
    ranking: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    remove: str | float | None = None,
    verify: bool = False,
    seeds: int | None = None,
    data: Any = None,
    eval: Any = None,
) -> PruneResult:
    """Write the smaller data set to `out`, in the form that it came in.

    `remove` is a share such as "30%"; by default the unforgettable rows go. With `verify`, models are trained
    on what is left, on as many random rows, and on all.
    """
    with guarded(), processes.together():
        share, target, warnings = _share(remove), Path(out).expanduser(), progress.Warnings()
        if (seeds is not None or eval is not None) and not verify:
            raise InputError("--seeds and --eval are for --verify. Add it, or leave them out.")
        if seeds is not None and seeds < 1:
            raise InputError(f"--seeds cannot be {seeds}. Give 1 or more.")
        # A path through a missing folder and back out of it exists only once that folder is made.
        if os.path.lexists(target) or target.resolve().exists():
            raise InputError(f"{target} exists, and nothing is ever written over. Choose a new --out.")
        experiment, source, scores = reopen_ranking(ranking, data, eval, warnings, tested=verify)
        if verify and not experiment.tests:
            raise InputError(f"--verify needs test rows, and {experiment.name} has none. Give --eval FILE.")
        count = int(scores["unforgettable"].sum()) if share is None else round(share * len(experiment))
        kept = _choose(experiment, scores["forgetting_score"] + 0.5 * ~scores["unforgettable"], count)
        if share is None:  # no other row goes in the place of one that its class needs
            kept = np.union1d(kept, np.flatnonzero(~scores["unforgettable"]))
        gone = np.setdiff1d(np.arange(len(experiment)), kept)
        if len(gone) < count:
            warnings.add(
                f"{count - len(gone):,} of the rows to remove will stay, so that every class keeps enough."
            )
        _write_subset(experiment, source, kept, target)
        subsets: dict[Any, np.ndarray] = {
            "all": np.arange(len(experiment)),
            "pruned": kept,
            "random": _choose(experiment, np.zeros(len(experiment)), len(gone), seed=1),
        }
        return PruneResult(
            kind=experiment.kind,
            out=os.fspath(out),
            rows=len(experiment),
            removed=len(gone),
            forgettable_removed=int((~scores["unforgettable"][gone]).sum()),
            kept=experiment.class_sizes(kept),
            verification={
                name: _retrain(experiment, rows, seeds or 1, name) for name, rows in subsets.items() if verify
            },
            warnings=warnings,
        )


def _choose(experiment: Experiment, scores: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """The rows left when the `count` lowest go, with ties in a seeded order.

    A class keeps at least half of what it would under even removal, and never less than one row.
    """
    order = np.lexsort((np.random.default_rng(seed).random(len(scores)), scores))
    classes = experiment.targets.numpy()[order] if experiment.classes else np.zeros(len(order), int)
    spare = np.ones(len(order), bool)
    for label in np.unique(classes):
        places = np.flatnonzero(classes == label)
        spare[places[-max(1, math.ceil(len(places) * (1 - count / len(order)) / 2)) :]] = False
    return np.setdiff1d(order, order[spare][:count])


def _retrain(experiment: Experiment, rows: np.ndarray, seeds: int, name: str) -> Retraining:
    """With other seeds than the ranking's, for as many epochs."""
    tests = []
    for seed in range(-1, -1 - seeds, -1):
        progress.note(f"Training on the {formats.count(len(rows), 'row')} of the set “{name}”.")
        tests.append(experiment.train(experiment.seeded_model(seed), rows, seed).test)
    return Retraining.model_validate({"rows": len(rows), "tests": tests})


def _share(value: str | float | None) -> float | None:
    if value is None:
        return None
    try:
        share = float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else float(value)
    except ValueError:
        share = math.nan
    if not 0 <= share < 1:
        raise InputError(f"--remove cannot be {value}. Give a share under 100%, such as 30%.")
    return share


@on_first
def _write_subset(experiment: Experiment, source: Any, kept: np.ndarray, out: Path) -> None:
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None or not (path.is_file() or isinstance(experiment, ImageExperiment)):
        raise _cannot(experiment)
    if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{out} lies within {path}, which stays as it is. Choose another --out.")
    ending = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    if path.is_file() and not is_idx_images(path) and not out.name.endswith(ending):
        raise InputError(f"The smaller set has the form of {path.name}. Give an --out that ends in {ending}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        if isinstance(experiment, ImageExperiment):
            _write_images(experiment, path, kept, partial)
        else:
            assert isinstance(experiment, TextExperiment)
            _write_rows(experiment, path, kept, partial)


def _write_images(experiment: ImageExperiment, path: Path, kept: np.ndarray, out: Path) -> None:
    if experiment.images.files:
        for file in [experiment.images.files[row] for row in kept] + experiment.images.unread:
            (out / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, out / file.relative_to(path))
    elif files := idx_files(path):
        out.mkdir()
        for file in files[0], idx_labels(files[0]):
            write_idx(out / file.name, read_idx(file)[kept])
        for file in *files[1:], *map(idx_labels, files[1:]):
            shutil.copyfile(file, out / file.name)
    else:
        arrays: dict[str, Any] = {
            name: one[kept] if "train" in name and one.shape[:1] == (len(experiment),) else one
            for name, one in read_arrays(path).items()
        }
        with out.open("wb") as archive:
            np.savez_compressed(archive, **arrays)


def _write_rows(experiment: TextExperiment, path: Path, kept: np.ndarray, out: Path) -> None:
    """Rows that could not be read were not ranked, and stay."""
    records = list(experiment.reader)
    gone = set(np.delete(experiment.positions, kept).tolist())
    stay = [position for position in range(len(records)) if position not in gone]
    if path.suffix.lower() in (".parquet", ".pq"):
        pq.write_table(pq.read_table(path).take(stay), out)
    elif path.suffix.lower() == ".xlsx":
        _write_workbook(path, experiment.reader.detected, {records[position].line for position in gone}, out)
    else:
        codec = gzip if path.suffix == ".gz" else None
        content = codec.decompress(path.read_bytes()) if codec else path.read_bytes()
        starts = [one.line for one in records]
        content = _of_array(content, stay, len(records)) or _of_lines(content, starts, gone)
        out.write_bytes(codec.compress(content) if codec else content)
    # Formats have many special cases, so the file is read back and compared.
    options, encodings = experiment.reader.options, Encodings(experiment.reader.options.encoding)
    options = replace(options, encoding=encodings.own(path) or encodings.rest)
    try:
        written = [row.content for row in Reader(out, options) if isinstance(row, Row)]
    except InputError:
        written = []
    if written != [row.content for row in map(records.__getitem__, stay) if isinstance(row, Row)]:
        raise _cannot(experiment)


def _write_workbook(path: Path, detected: str, lines: set[int], out: Path) -> None:
    """Formulas become their values: moved, they would point at other rows."""
    workbook = openpyxl.load_workbook(path, data_only=True)
    for sheet in (one for one in workbook.worksheets if f"sheet {one.title!r}" in detected):
        # Deleting one row moves all below it, which for many rows would take hours.
        last, width, passed = sheet.max_row, get_column_letter(sheet.max_column), 0
        for line in range(1, last + 1):
            if line in lines:
                passed += 1
            else:
                sheet.move_range(f"A{line}:{width}{line}", rows=-passed)
        sheet.delete_rows(last - passed + 1, passed)
    workbook.save(out)


def _of_array(content: bytes, stay: Sequence[int], count: int) -> bytes | None:
    try:
        rows = json.loads(content)
    except ValueError:
        return None
    if not (isinstance(rows, list) and len(rows) == count):
        return None
    text = json.dumps([rows[position] for position in stay], ensure_ascii=False, indent=1)
    return text.encode(errors="backslashreplace")


def _of_lines(content: bytes, starts: Sequence[int], gone: set[int]) -> bytes:
    """A row has the lines up to the next one's first. What stays is kept byte for byte."""
    lines = content.splitlines(keepends=True)
    ends = [*starts[1:], len(lines) + 1]
    dropped = {line for position in gone for line in range(starts[position], ends[position])}
    mark = b"\xef\xbb\xbf" if 1 in dropped and content.startswith(b"\xef\xbb\xbf") else b""
    return mark + b"".join(line for number, line in enumerate(lines, 1) if number not in dropped)


def _cannot(experiment: Experiment) -> InputError:
    return InputError(
        f"{experiment.name} cannot be written again in its own form. Save it as one JSONL, CSV or Parquet "
        "file in UTF-8 and rank that, or filter it yourself by examples.csv."
    )
