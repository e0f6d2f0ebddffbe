"""The run folder: who may write to it, and reading and writing what it holds."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from keeptune import processes
from keeptune.errors import InputError, first_line
from keeptune.runs.atomic import PARTIAL_SUFFIX, remove, replacing, write_text
from keeptune.runs.records import (
    FORMAT,
    CurvePoint,
    Generation,
    ItemScore,
    Manifest,
    Record,
    Reply,
    Result,
    RunData,
    StepLog,
)

R = TypeVar("R", bound=Record)

_LOCK = ".lock"
_HASHED = "sha256:"
TENSORBOARD = "tensorboard"
_TABLES: dict[str, tuple[str, type[Record]]] = {
    "items": ("scores.parquet", ItemScore),
    "log": ("log.parquet", StepLog),
    "curve": ("curve.parquet", CurvePoint),
    "generations": ("generations.parquet", Generation),
}
_REPLIES = "behaviour.parquet"  # only in runs that scored behaviour
# The commands whose folders begin like a run's and hold something else.
_NOT_RUNS = {
    "sweep": "a sweep, not one run. Give the folder of one of its arms.",
    "inspect": "an inspection, not a run. Give one of the models that it compared, or a run's folder.",
    "study": "a study, not one run. Give the model of one of its stages, under stages/.",
    "facts meta-train": "a scorer, not a run. Give it to --scorer, or to `keeptune facts show`.",
    "tasks add": "a task model, not a run. Give it to `keeptune tasks predict`.",
    "tasks run": "a benchmark, which keeps no model. Make one with `keeptune tasks add`.",
    "examples rank": "a ranking, which keeps no model. Give it to `keeptune examples prune`.",
    "examples alternate": "an experiment, which keeps no model.",
    "facts build": "sets of facts, not a run. Give them to `keeptune facts run`.",
    "facts run": "a benchmark, which keeps no model. Train one with `keeptune tune`.",
    "facts periods": "a benchmark, which keeps no model. Train one with `keeptune tune`.",
}


class RunFolder:
    """`run.json` is written first and `result.json` last: a folder that has both is finished."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"
        self.report = self.path / "report.html"
        self.job = self.path / "job.toml"
        self.rows = self.path / "rows.csv"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self._manifest = self.path / "run.json"
        self._result = self.path / "result.json"

    @property
    def started(self) -> bool:
        return self._manifest.is_file()

    @property
    def used(self) -> bool:
        """Whether it holds work. A run that ended before its first checkpoint does not block another."""
        if not self.started:
            return False
        self.manifest()  # a newer release's folder is refused, whatever it holds
        names = {entry.name for entry in self.path.iterdir() if entry.suffix != PARTIAL_SUFFIX}
        return bool(names - {_LOCK, TENSORBOARD, self._manifest.name, self.job.name})

    @property
    def finished(self) -> bool:
        return self.started and self._result.is_file()

    def manifest(self) -> Manifest:
        return read_record(self._manifest, Manifest)

    def result(self) -> Result:
        if not self.started:
            raise InputError(
                f"{self.path} is not a run folder: it has no run.json. Give a run's --out folder."
            )
        if other := _NOT_RUNS.get(self.manifest().command):
            raise InputError(f"{self.path} holds {other}")
        result = self._last_record(Result)
        result._origin.folder = self.path.absolute()
        return result

    def _last_record(self, kind: type[R], what: str = "run", state: str = "has not finished") -> R:
        self.manifest()  # a newer release's folder is refused, finished or not
        if not self.finished:
            raise InputError(f"The {what} in {self.path} {state}. Run its command again to resume.")
        return read_record(self._result, kind)

    def run_data(self) -> RunData:
        result = self.result()
        tables: dict[str, Any] = {
            field: _read_table(self.path / name, record) for field, (name, record) in _TABLES.items()
        }
        if result.behaviour and result.behaviour.passed:
            tables["replies"] = _read_table(self.path / _REPLIES, Reply)
        return RunData(result=result, **tables)

    def require_ours_or_empty(self) -> None:
        if self.started or not self.path.exists():
            return
        ours = {_LOCK, self._manifest.name + PARTIAL_SUFFIX}
        if not self.path.is_dir() or any(entry.name not in ours for entry in self.path.iterdir()):
            raise InputError(f"{self.path} exists and is not a run folder. Choose a new or empty --out.")

    def require_same_run(self, command: str, requested: dict[str, Any], inputs: dict[str, str]) -> None:
        stored = self.manifest()
        then, now = as_stored(stored.requested), as_stored(requested)
        # A setting that an older release did not have is absent there, and unset by default here.
        differences = [
            f"{key} was {_shown(then.get(key))}, now {_shown(now.get(key))}"
            for key in sorted(then.keys() | now.keys())
            if then.get(key) != now.get(key)
        ]
        for role in sorted(stored.inputs.keys() | inputs.keys()):
            if (old := stored.inputs.get(role)) != (new := inputs.get(role)):
                change = "is new" if old is None else "is gone" if new is None else "has changed"
                differences.append(f"the {role} {change}")
        if stored.command != command:
            differences = [f"it was made by `keeptune {stored.command}`"]
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Nothing was changed. Choose a new --out, or repeat the original command."
            )

    def comparable(self, fingerprints: dict[str, str]) -> dict[str, str]:
        """Only the fingerprints that the release which began this run also took."""
        if not self.used:
            return fingerprints
        return {role: one for role, one in fingerprints.items() if role in self.manifest().inputs}

    @contextmanager
    def claimed(self, manifest: Manifest) -> Iterator[None]:
        """Lock the folder for this run. The system frees the lock when the process dies, however it dies."""
        lock = FileLock(self.path / _LOCK)
        try:
            self._claim(lock, manifest)
            if not all(processes.gathered(self.started)):
                raise InputError(
                    f"Not every process can see {self.path}. Choose an --out on a shared file system, "
                    "and mount NFS with lookupcache=positive."
                )
            yield
        finally:
            lock.release()

    @processes.on_first
    def _claim(self, lock: BaseFileLock, manifest: Manifest) -> None:
        self.require_ours_or_empty()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or choose a new --out."
            ) from None
        except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        if self.used:
            self.require_same_run(manifest.command, manifest.requested, manifest.inputs)
        else:
            stored = {"requested": as_stored(manifest.requested), "settings": as_stored(manifest.settings)}
            write_text(self._manifest, manifest.model_copy(update=stored).model_dump_json(indent=2))

    @processes.on_first
    def store_settings(self, **chosen: Any) -> None:
        """Store choices that needed the weights, so that a resumed run uses the same ones."""
        manifest = self.manifest()
        manifest = manifest.model_copy(update={"settings": manifest.settings | chosen})
        write_text(self._manifest, manifest.model_dump_json(indent=2))

    @processes.on_first
    def finish(self, run_data: RunData, page: str) -> None:
        for field, (name, _) in _TABLES.items():
            _write_table(self.path / name, getattr(run_data, field))
        if run_data.replies:
            _write_table(self.path / _REPLIES, run_data.replies)
        write_text(self.report, page)
        write_text(self._result, run_data.result.model_dump_json(indent=2))
        remove(self.checkpoint)


class ResultFolder(RunFolder):
    """The folder of a command whose result is one record, which names that command."""

    def require_command(self, wanted: str) -> None:
        if (command := self.manifest().command) != wanted:
            raise InputError(
                f"{self.path} was made by `keeptune {command}`. Give a folder of `keeptune {wanted}`."
            )

    def read(self, kind: type[R]) -> R:
        self.require_command(kind.model_fields["command"].default)
        return self._last_record(kind)

    def store(self, result: Record, page: str | None = None) -> None:
        if page is not None:
            write_text(self.report, page)
        write_text(self._result, result.model_dump_json())
        remove(self.checkpoint)


def require_known_format(path: Path, version: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise damaged(path, "it names no format version")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this keeptune reads up to format {FORMAT}. Upgrade keeptune."
        )


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Restore it from a copy, or run again with a new --out.")


def hashed(text: str | None) -> str | None:
    """A hash that tells one text from another without revealing it."""
    if not text or text.startswith(_HASHED):
        return text
    return _HASHED + hashlib.sha256(text.encode(errors="replace")).hexdigest()


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("text") is False and settings.get("system"):
        return settings | {"system": hashed(settings["system"])}
    return settings


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    return "it is missing" if isinstance(error, FileNotFoundError) else first_line(error)


def read_record(path: Path, record: type[R]) -> R:
    try:
        return parse_record(path, path.read_bytes(), record)
    except OSError as error:
        raise damaged(path, _cause(error)) from error


def parse_record(path: Path, text: str | bytes, record: type[R]) -> R:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, _cause(error)) from error
    require_known_format(path, content.get("format") if isinstance(content, dict) else None)
    try:
        return record.model_validate(content)
    except ValidationError as error:
        raise damaged(path, _cause(error)) from error


def _write_table(path: Path, records: Sequence[Record]) -> None:
    rows = [record.model_dump() for record in records]
    # Parquet has no column type for a mapping whose keys vary or are absent, so those are JSON.
    for row in rows:
        row.update({key: json.dumps(value) for key, value in row.items() if isinstance(value, dict)})
    with replacing(path) as partial:
        pq.write_table(pa.Table.from_pylist(rows), partial, write_page_checksum=True)


def _read_table(path: Path, record: type[R]) -> list[R]:
    mappings = [name for name, field in record.model_fields.items() if isinstance(field.default, dict)]
    try:
        rows = pq.ParquetFile(path, page_checksum_verification=True).read().to_pylist()
        return [record.model_validate(row | {key: json.loads(row[key]) for key in mappings}) for row in rows]
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise damaged(path, _cause(error)) from error
