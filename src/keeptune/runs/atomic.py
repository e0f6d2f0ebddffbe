"""Writes that either happen whole or leave what was there before."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keeptune.errors import InputError
from keeptune.processes import on_first

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to fill, as a file or a folder, which then replaces `path`.

    It lies in a folder with a fixed name, so the next attempt clears whatever a killed one left. The caller
    must hold a lock against other writers, and in a run of several processes be marked `on_first`.

    A rename cannot replace a folder, so the old one is moved aside first, and restored on failure.
    """
    scratch = _scratch(path)
    aside = scratch / f"{path.name}.old"

    def tidy() -> None:
        if aside.exists() and not path.exists():
            aside.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)

    tidy()
    scratch.mkdir()
    try:
        yield scratch / path.name
        for file in filter(Path.is_file, scratch.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if path.is_dir():
            if not (scratch / path.name).is_dir():
                raise InputError(
                    f"{path} is a folder, and a file is to be written. Give the file's own name."
                )
            path.rename(aside)
        (scratch / path.name).replace(path)
    finally:
        tidy()


@on_first
def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@on_first
def remove(path: Path) -> None:
    """Delete a file, and any unfinished attempt to replace it."""
    path.unlink(missing_ok=True)
    shutil.rmtree(_scratch(path), ignore_errors=True)


@on_first
def remove_folder(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def _scratch(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)
