"""Writing some rows of a data set in the form that it came in."""

import gzip
import json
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

from keeptune.errors import InputError
from keeptune.inputs.files.encodings import Encodings
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Row
from keeptune.jobs.examples.images import idx
from keeptune.jobs.examples.images.reading import idx_files, read_arrays
from keeptune.jobs.examples.pictures import Pictures
from keeptune.jobs.examples.subject import Subject
from keeptune.jobs.examples.texts import TextSubject
from keeptune.processes import on_first
from keeptune.runs.atomic import replacing


@on_first
def write_subset(subject: Subject, source: Any, kept: np.ndarray, out: Path) -> None:
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None or not (path.is_file() or isinstance(subject, Pictures)):
        raise _cannot(subject)
    if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{out} lies within {path}, which stays as it is. Choose another --out.")
    ending = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    if path.is_file() and not idx.is_images(path) and not out.name.endswith(ending):
        raise InputError(f"The smaller set has the form of {path.name}. Give an --out that ends in {ending}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        if isinstance(subject, Pictures):
            _write_images(subject, path, kept, partial)
        else:
            assert isinstance(subject, TextSubject)
            _write_rows(subject, path, kept, partial)


def _write_images(subject: Pictures, path: Path, kept: np.ndarray, out: Path) -> None:
    if subject.images.files:
        for file in [subject.images.files[row] for row in kept] + subject.images.unread:
            (out / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, out / file.relative_to(path))
    elif pair := idx_files(path):
        out.mkdir()
        for file in pair[0], idx.labels_beside(pair[0]):
            idx.write(out / file.name, idx.read(file)[kept])
        for file in (pair[1], idx.labels_beside(pair[1])) if pair[1] else ():
            shutil.copyfile(file, out / file.name)
    else:
        arrays: dict[str, Any] = {
            name: one[kept] if "train" in name and one.shape[:1] == (len(subject),) else one
            for name, one in read_arrays(path).items()
        }
        with out.open("wb") as archive:
            np.savez_compressed(archive, **arrays)


def _write_rows(subject: TextSubject, path: Path, kept: np.ndarray, out: Path) -> None:
    """Rows that could not be read were not ranked, and stay."""
    records = list(subject.reader)
    gone = set(np.delete(subject.positions, kept).tolist())
    stay = [position for position in range(len(records)) if position not in gone]
    if path.suffix.lower() in (".parquet", ".pq"):
        pq.write_table(pq.read_table(path).take(stay), out)
    elif path.suffix.lower() == ".xlsx":
        _write_workbook(path, subject.reader.detected, {records[position].line for position in gone}, out)
    else:
        codec = gzip if path.suffix == ".gz" else None
        content = codec.decompress(path.read_bytes()) if codec else path.read_bytes()
        content = _of_array(content, stay, len(records)) or _of_lines(
            content, [one.line for one in records], gone
        )
        out.write_bytes(codec.compress(content) if codec else content)
    # Formats have many corners, so the result is held to what it must be.
    options, encodings = subject.reader.options, Encodings(subject.reader.options.encoding)
    options = replace(options, encoding=encodings.own(path) or encodings.rest)
    try:
        written = [row.content for row in Reader(out, options) if isinstance(row, Row)]
    except InputError:
        written = []
    if written != [row.content for row in map(records.__getitem__, stay) if isinstance(row, Row)]:
        raise _cannot(subject)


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
    return json.dumps([rows[position] for position in stay], ensure_ascii=False, indent=1).encode(
        errors="backslashreplace"
    )


def _of_lines(content: bytes, starts: Sequence[int], gone: set[int]) -> bytes:
    """A row has the lines up to the next one's first. What stays is kept byte for byte."""
    lines = content.splitlines(keepends=True)
    ends = [*starts[1:], len(lines) + 1]
    dropped = {line for position in gone for line in range(starts[position], ends[position])}
    mark = b"\xef\xbb\xbf" if 1 in dropped and content.startswith(b"\xef\xbb\xbf") else b""
    return mark + b"".join(line for number, line in enumerate(lines, 1) if number not in dropped)


def _cannot(subject: Subject) -> InputError:
    return InputError(
        f"{subject.name} cannot be written again in its own form. Save it as one JSONL, CSV or Parquet "
        "file in UTF-8 and rank that, or filter it yourself by examples.csv."
    )
