"""Checksums that detect damage to stored models and tensors."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from keeptune.runs.folder import damaged, read_record, require_known_format
from keeptune.runs.records import FORMAT, Record

if TYPE_CHECKING:
    from torch import Tensor

CONTENTS_FILE = "keeptune.json"
_CARD = "README.md"  # it is the user's to edit


class Contents(Record):
    """`keeptune.json`, in the folder of a model that keeptune saved."""

    format: int = FORMAT
    files: dict[str, str] = {}  # the SHA-256 of each
    base: str | None = None  # for an adapter, the digest of the model that it was trained on


def file_checksums(path: Path) -> dict[str, str]:
    """The checksum of a file, or of every file in a folder, by relative path."""
    files = filter(Path.is_file, [path, *sorted(path.rglob("*"))])
    return {file.relative_to(path).as_posix(): _checksum(file) for file in files}


def tensors_checksum(tensors: Mapping[str, "Tensor"], header: str = "") -> str:
    import torch

    content = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        content.update(name.encode())
        content.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()


def load_tensors(
    path: Path, *, header: str | None = None, require_checksum: bool = False
) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """A safetensors file's tensors and metadata. Damage raises `SafetensorError`, for the caller to word.

    `header` names a metadata entry that the checksum covers too, and that has the format version itself.
    Release 0.1 wrote some kinds of file without a checksum.
    """
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if header is None:
            version = metadata.get("format", "")
            require_known_format(path, int(version) if version.isdigit() else None)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    checked = require_checksum or "checksum" in metadata
    if checked and metadata.get("checksum") != tensors_checksum(tensors, metadata[header] if header else ""):
        raise SafetensorError("its checksum does not match")
    return tensors, metadata


def record_contents(folder: Path, base: str | None = None) -> None:
    files = {name: checksum for name, checksum in file_checksums(folder).items() if name != _CARD}
    contents = Contents(files=files, base=base)
    (folder / CONTENTS_FILE).write_text(contents.model_dump_json(indent=2), encoding="utf-8")


def contents_of(folder: Path) -> Contents:
    """Empty for a model that another tool saved, or a release without checksums."""
    path = folder / CONTENTS_FILE
    return read_record(path, Contents) if path.exists() else Contents()


def require_intact(folder: Path, ending: str = "") -> None:
    """Check a saved model's files, or only those whose names end with `ending`."""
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
