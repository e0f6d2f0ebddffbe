"""The cache of work that runs can share. Losing an entry costs only time.

Beside each entry lie its locks and its checksums, whose modification time is that of its last use.

The subfolder `kept` holds rows and paths that run folders leave out for privacy and later commands need.
Those cannot be recomputed, so neither the size limit nor clearing the cache removes them.
"""

import hashlib
import json
import math
import os
import re
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout

from keeptune import processes
from keeptune.errors import InputError, RunError
from keeptune.processes import on_first
from keeptune.runs.atomic import replacing, write_text
from keeptune.runs.checksums import file_checksums

T = TypeVar("T")

GB = 10**9
_USUAL_LIMIT = 20  # GB
# The cache may be a folder that holds other things too, and only names like these are ever deleted.
_ENTRY = re.compile(r"[a-z-]+-[0-9a-f]{32}(?=\.|$)")
_pinned: dict[Path, BaseFileLock] = {}


@dataclass(frozen=True)
class Entry:
    path: Path
    files: list[Path]  # the entry, its checksums and its locks
    size: int
    used: float


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("KEEPTUNE_CACHE") or shared / "keeptune")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(
            f"Cannot create the cache {folder}: {error.strerror}. Set KEEPTUNE_CACHE to a writable folder."
        ) from error
    return folder


def size_limit() -> int:
    given = os.environ.get("KEEPTUNE_CACHE_GB") or _USUAL_LIMIT
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return round(float(given) * GB)
    raise InputError(f"KEEPTUNE_CACHE_GB cannot be {given!r}. Set it to a number of gigabytes, such as 50.")


def read_cached(kind: str, key: object, build: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """What `read` makes of the entry for `key`, which may be evicted once `read` has returned.

    If it is missing or damaged, `build` first writes it to the path that it is given.
    """
    entry, limit = cache_folder() / f"{kind}-{digest_of(key)}", size_limit()
    checksums = entry.with_suffix(".checksums")
    with FileLock(entry.with_suffix(".lock")), processes.alone():
        if checksums.exists() and checksums.read_bytes() == _listing(entry):
            checksums.touch()
            # An entry that an older version wrote in another form is rebuilt.
            with suppress(ValueError):
                return read(entry)
        with replacing(entry) as partial:
            build(partial)
            checksums.write_bytes(_listing(partial))
        shrink(limit)
        return read(entry)


def is_cached(kind: str, key: object) -> bool:
    return (cache_folder() / f"{kind}-{digest_of(key)}").exists()


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The entry's path. It is not evicted until this process ends."""

    def pin(entry: Path) -> Path:
        if entry not in _pinned:
            _pinned[entry] = FileLock(entry.with_suffix(f".{uuid4().hex}.lock"), thread_local=False)
            _pinned[entry].acquire()
        return entry

    return read_cached(kind, key, build, pin)


def remembered(kind: str, key: object, compute: Callable[[], T]) -> T:
    """Cache a small JSON value in SQLite, for kinds that have too many entries for a file each."""
    path, digest = cache_folder() / f"{kind}-{digest_of(kind)}.sqlite", digest_of(key)
    with _ignoring_failure(path), closing(sqlite3.connect(path)) as table:
        for stored, checksum in table.execute("SELECT value, checksum FROM entries WHERE key = ?", [digest]):
            if checksum == digest_of([digest, stored]):
                return json.loads(stored)
    value = compute()
    stored = json.dumps(value)
    with _ignoring_failure(path), closing(sqlite3.connect(path)) as table, table:
        table.execute("PRAGMA synchronous = OFF")
        table.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT, checksum TEXT)")
        table.execute("REPLACE INTO entries VALUES (?, ?, ?)", [digest, stored, digest_of([digest, stored])])
    return value


def entries() -> list[Entry]:
    """The least recently used first."""
    groups: dict[Path, list[Path]] = {}
    for file in cache_folder().iterdir():
        if name := _ENTRY.match(file.name):
            groups.setdefault(file.with_name(name[0]), []).append(file)
    found = []
    for path, files in groups.items():
        with suppress(FileNotFoundError):  # another process is building or evicting it
            used = max(file.stat().st_mtime for file in files)
            found.append(Entry(path, files, sum(map(size_of, files)), used))
    return sorted(found, key=lambda entry: entry.used)


def shrink(limit: int) -> None:
    """Evict until the entries take less than `limit` bytes, or only those in use are left."""
    present = entries()
    size = sum(entry.size for entry in present)
    for entry in present:
        if size < limit:
            return
        with suppress(Timeout, OSError):
            _evict(entry)
            size -= entry.size


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def digest_of(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _evict(entry: Entry) -> None:
    with ExitStack() as held:
        held.enter_context(FileLock(entry.path.with_suffix(".lock"), blocking=False))
        locks = list(entry.path.parent.glob(f"{entry.path.name}.*.lock"))
        for lock in locks:
            held.enter_context(FileLock(lock, blocking=False))
        for file in (file for file in entry.files if file.suffix != ".lock"):
            shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
        for lock in entry.path.with_suffix(".lock"), *locks:
            lock.unlink(missing_ok=True)


def _listing(entry: Path) -> bytes:
    return json.dumps(file_checksums(entry)).encode()


@contextmanager
def _ignoring_failure(table: Path) -> Iterator[None]:
    """A table that is busy or full is skipped, and one that is damaged is deleted."""
    try:
        yield
    except sqlite3.OperationalError:
        pass
    except sqlite3.DatabaseError:
        table.unlink(missing_ok=True)


def _kept_folder() -> Path:
    return cache_folder() / "kept"


def kept_files() -> list[Path]:
    return sorted(_kept_folder().glob("*.kept"))


@on_first
def keep(key: str, text: str) -> None:
    _kept_folder().mkdir(mode=0o700, exist_ok=True)
    with FileLock(_kept_folder() / ".lock"):
        write_text(_kept_path(key), f"{digest_of(text)} {text}")


@on_first
def kept(key: str) -> str | None:
    """The text that `keep` stored, or None if it is gone or damaged."""
    if not _kept_path(key).is_file():
        return None
    checksum, _, text = _kept_path(key).read_text(encoding="utf-8", errors="replace").partition(" ")
    return text if checksum == digest_of(text) else None


def _kept_path(key: str) -> Path:
    return _kept_folder() / f"{digest_of(key)}.kept"
