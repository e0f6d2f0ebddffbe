"""What run folders leave with their owner: rows and paths that later commands need.

It lies in the cache's folder, but cannot be computed again. So the size limit never evicts it, and
clearing the cache spares it.
"""

from pathlib import Path

from filelock import FileLock

from keeptune.processes import on_first
from keeptune.runs.atomic import write_text
from keeptune.runs.cache import cache_folder, digest_of


def kept_folder() -> Path:
    return cache_folder() / "kept"


def kept_files() -> list[Path]:
    return sorted(kept_folder().glob("*.kept"))


@on_first
def keep(key: str, text: str) -> None:
    kept_folder().mkdir(mode=0o700, exist_ok=True)
    with FileLock(kept_folder() / ".lock"):
        write_text(_path(key), f"{digest_of(text)} {text}")


@on_first
def kept(key: str) -> str | None:
    """None if it is gone or damaged."""
    if not _path(key).is_file():
        return None
    checksum, _, text = _path(key).read_text(encoding="utf-8", errors="replace").partition(" ")
    return text if checksum == digest_of(text) else None


def _path(key: str) -> Path:
    return kept_folder() / f"{digest_of(key)}.kept"
