"""Which files of a folder are data."""

import os
from pathlib import Path

from keeptune.errors import InputError
from keeptune.inputs.files import formats, streams

_DATA = formats.JSON | formats.TABLES
_ABOUT_THE_DATA = ("readme", "license", "licence", "notice", "sources", "dataset_info", "dataset_infos")
_NAMES_SHOWN = 5


def list_files(folder: Path, name: str) -> tuple[list[Path], list[str]]:
    """The files to read, in a fixed order, and notes on the choice."""
    found, passed_over = _walk(folder, name)
    has_rows = any(formats.extension(path) in _DATA for path in found)
    files: list[Path] = []
    for path in found:
        readable = formats.extension(path) in _DATA | formats.TEXT and path.is_file()
        describes_rows = has_rows and _stem(path) in _ABOUT_THE_DATA
        (files if readable and not describes_rows else passed_over).append(path)
    if not files:
        seen = f" It holds {_some(passed_over, folder)}." if passed_over else ""
        raise InputError(
            f"{name} has no JSONL, JSON, CSV, TSV, Parquet, xlsx, text or Markdown file.{seen} "
            "Pass a file, or give the files one of those extensions."
        )

    notes = [f"{name}: passed over {_some(passed_over, folder)}."] if passed_over else []
    stems = {_stem(path).partition("-")[0] for path in files}
    if "train" in stems and stems & {"test", "dev", "val", "valid", "validation"}:
        notes.append(f"{name}: its training and test files are all read. To keep them apart, pass one file.")
    return files, notes


def _walk(folder: Path, name: str) -> tuple[list[Path], list[Path]]:
    def fail(error: OSError) -> None:
        raise streams.unreadable(error.filename or name, error)

    files: list[Path] = []
    passed_over: list[Path] = []
    for root, subfolders, names in os.walk(folder, onerror=fail):
        here = Path(root)
        visible = [entry for entry in subfolders if not _is_hidden(entry)]
        # A link can lead in a circle, and a run's own output must not become its data.
        shunned = [
            entry for entry in visible if (here / entry).is_symlink() or (here / entry / "run.json").exists()
        ]
        subfolders[:] = [entry for entry in visible if entry not in shunned]
        passed_over += [here / entry for entry in shunned]
        files += [here / entry for entry in names if not _is_hidden(entry)]
    return sorted(files, key=lambda path: path.parts), sorted(passed_over)


def _is_hidden(entry: str) -> bool:
    """Excel's lock files start with ~$."""
    return entry.startswith((".", "~$", "__MACOSX"))


def _stem(path: Path) -> str:
    return path.name.lower().partition(".")[0]


def _some(paths: list[Path], folder: Path) -> str:
    shown = ", ".join(str(path.relative_to(folder)) for path in paths[:_NAMES_SHOWN])
    return shown + (f" and {len(paths) - _NAMES_SHOWN:,} more" if len(paths) > _NAMES_SHOWN else "")
