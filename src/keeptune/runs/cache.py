"""The cache of work that runs can share. Deleting it costs time and nothing else."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from keeptune import processes
from keeptune.errors import RunError
from keeptune.runs.atomic import replacing

T = TypeVar("T")


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("KEEPTUNE_CACHE") or shared / "keeptune")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(
            f"Cannot create the cache {folder}: {error.strerror}. Set KEEPTUNE_CACHE to a writable folder."
        ) from error
    return folder


def cached(kind: str, key: object, build: Callable[[Path], object], fresh: bool = False) -> Path:
    """The entry for `key`, which `build` writes to the path it is given if it is missing or `fresh`."""
    entry = cache_folder() / f"{kind}-{_digest(key)}"
    with FileLock(f"{entry}.lock"), processes.alone():
        if fresh or not entry.exists():
            with replacing(entry) as partial:
                build(partial)
    return entry


def read_cached(kind: str, key: object, build: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """What `read` makes of the entry. One that it finds damaged (a ValueError) or in part is built again."""
    entry = cached(kind, key, build)
    try:
        return read(entry)
    except (FileNotFoundError, ValueError):
        return read(cached(kind, key, build, fresh=True))


def remembered(kind: str, key: object, compute: Callable[[], T]) -> T:
    """For small values of JSON that come in thousands, where a file for each would be too many."""
    path, digest = cache_folder() / f"{kind}.sqlite", _digest(key)
    with suppress(sqlite3.Error, ValueError), closing(sqlite3.connect(path)) as table:
        for (stored,) in table.execute("SELECT value FROM entries WHERE key = ?", [digest]):
            return json.loads(stored)
    value = compute()
    # A table that is busy or damaged costs time and nothing else.
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as table, table:
        table.execute("PRAGMA synchronous = OFF")
        table.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT)")
        table.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", [digest, json.dumps(value)])
    return value


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]
