"""Telling what was stored from what has been damaged since."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from keeptune.runs.folder import damaged, read_record
from keeptune.runs.records import FORMAT, Record

if TYPE_CHECKING:
    from torch import Tensor

CONTENTS_FILE = "keeptune.json"
_CARD = "README.md"  # it is the user's to edit


class Contents(Record):
    """Of the folder of a model that keeptune saved."""

    format: int = FORMAT
    files: dict[str, str] = {}  # the SHA-256 of each
    base: str | None = None  # for an adapter, the digest of the model that it was trained on


def file_checksums(path: Path) -> dict[str, str]:
    """Of a file, or of all those in a folder, by their paths from there."""
    files = filter(Path.is_file, [path, *sorted(path.rglob("*"))])
    return {file.relative_to(path).as_posix(): _checksum(file) for file in files}


def tensors_checksum(tensors: Mapping[str, "Tensor"], header: str = "") -> str:
    import torch

    content = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        content.update(name.encode())
        content.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()


def record_contents(folder: Path, base: str | None = None) -> None:
    files = {name: checksum for name, checksum in file_checksums(folder).items() if name != _CARD}
    contents = Contents(files=files, base=base)
    (folder / CONTENTS_FILE).write_text(contents.model_dump_json(indent=2), encoding="utf-8")


def contents_of(folder: Path) -> Contents:
    """Empty for a model that another tool saved, or a release without checksums."""
    path = folder / CONTENTS_FILE
    return read_record(path, Contents) if path.exists() else Contents()


def require_intact(folder: Path, ending: str = "") -> None:
    """With `ending`, only the files whose names end so."""
    if not folder.is_dir():
        raise damaged(folder, "it is missing")
    for name, checksum in contents_of(folder).files.items():
        if not name.endswith(ending):
            continue
        if not (folder / name).is_file():
            raise damaged(folder / name, "it is missing")
        if _checksum(folder / name) != checksum:
            raise damaged(folder / name, f"its checksum is not the one in {CONTENTS_FILE}")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
