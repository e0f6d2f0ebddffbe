"""Where rows come from: files, or values in memory. An origin has parts, its files, and a content hash."""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from keeptune.errors import InputError
from keeptune.inputs.files import formats, hub, loaded, streams
from keeptune.inputs.files.folders import Folder
from keeptune.inputs.files.json_rows import NotJson
from keeptune.inputs.files.records import ColumnJudge, Reading, Record, Records, Unreadable
from keeptune.inputs.files.streams import Encodings

_ROWS_LOOKED_AT = 20


class Part(NamedTuple):
    name: str
    read: Callable[[Reading], Records]


def locate(
    source: Any, encodings: Encodings, columns: ColumnJudge, label: str | None = None
) -> "_Files | _Loaded":
    """`label` names rows in memory in messages."""
    if not isinstance(source, str | os.PathLike):
        return _Loaded(label or "rows in memory", "rows in memory", _checked_rows(source))
    name = os.fsdecode(source)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for Excel's "~$" names)
    try:
        mode = os.stat(os.path.expanduser(name)).st_mode  # noqa: PTH111, PTH116 (pathlib takes "" as ".")
    except (FileNotFoundError, NotADirectoryError, ValueError):
        if isinstance(source, str) and (hub_id := hub.parse_id(name)):
            return _Loaded(name, "hub data set", lambda: hub.load(hub_id, name))
        raise InputError(_no_such_file(name)) from None
    except OSError as error:
        raise streams.unreadable(name, error) from None
    if stat.S_ISDIR(mode) and hub.is_saved(path):
        return _Loaded(name, "saved data set", lambda: hub.load_saved(path, name))
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise InputError(
            f"{name} is a pipe or a device, and the data is read more than once. Save it to a file."
        )
    return _Files(name, path, encodings, columns)


def first_names(records: Records) -> Iterator[Iterable[Any]]:
    """The column names of each of the first rows."""
    return (row.values.keys() for row in islice(records, _ROWS_LOOKED_AT) if isinstance(row, Record))


def _no_such_file(name: str) -> str:
    if "://" in name:
        return f"{name}: no such file. Download it first, or give a hub data set as OWNER/NAME."
    if hub.parse_id(f"hf:{name}") and "." not in name:
        return f"{name}: no such file or folder. Check the path; for a hub data set, write hf:{name}."
    return f"{name}: no such file or folder. Check the path."


def _checked_rows(rows: Any) -> Callable[[], Any]:
    if isinstance(rows, Iterator):
        raise InputError("The rows are read more than once, so an iterator will not do. Pass a list.")
    is_splits = isinstance(rows, Mapping) and all(map(loaded.is_dataset, rows.values()))
    if not is_splits and (not isinstance(rows, Iterable) or isinstance(rows, bytes | Mapping)):
        raise InputError(
            f"Rows cannot be read from a {type(rows).__name__}. "
            "Pass a path, a hub id, a data set or a list of dicts."
        )
    return lambda: rows


class _Files:
    """A file, or the files of a folder."""

    def __init__(self, name: str, path: Path, encodings: Encodings, columns: ColumnJudge) -> None:
        self.name, self._path, self._encodings, self._columns = name, path, encodings, columns
        self.folder = Folder(path, name, self._has_rows) if path.is_dir() else None
        self.notes = self.folder.notes if self.folder else []
        self._paths = {name: path}
        if self.folder:
            self._paths = {self._name_of(file): file for file in self.folder.files}

    def _name_of(self, file: Path) -> str:
        return str(Path(self.name) / file.relative_to(self._path))

    def _has_rows(self, file: Path, beside_documents: bool) -> bool:
        reading = Reading(self._name_of(file), self._columns)
        records = formats.read(file, reading, self._encodings, in_folder=True)
        try:
            return any(self._columns.roles_filled(names) for names in first_names(records))
        except (NotJson, Unreadable):
            if beside_documents:
                return False
            raise

    def parts(self) -> list[Part]:
        return [Part(name, self._read) for name in self._paths]

    def _read(self, reading: Reading) -> Records:
        return formats.read(self._paths[reading.file], reading, self._encodings, in_folder=bool(self.folder))

    def digest(self) -> str:
        """A hash of the unpacked bytes, since gzip stores a time and a name in the packed ones."""
        digests = []
        for name, path in self._paths.items():
            with streams.open_bytes(path, name) as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())  # type: ignore[call-overload]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest() if self.folder else digests[0]


class _Loaded:
    """Rows that are Python values, fetched on first use."""

    def __init__(self, name: str, kind: str, fetch: Callable[[], Any]) -> None:
        self.name, self._kind, self._fetch = name, kind, fetch
        self.notes: list[str] = []
        self.folder: Folder | None = None
        self._fetched: Any = None

    def _rows(self) -> Any:
        if self._fetched is None:
            rows = self._fetch()
            self._fetched, self.notes = (
                hub.choose_split(rows, self.name) if isinstance(rows, Mapping) else (rows, [])
            )
        return self._fetched

    def parts(self) -> list[Part]:
        self._rows()
        return [Part(self.name, self._read)]

    def _read(self, reading: Reading) -> Records:
        reading.format = self._kind
        return loaded.read(self._rows(), reading)

    def digest(self) -> str:
        rows = self._rows()
        content = hashlib.sha256(json.dumps(loaded.class_names(rows)).encode())
        try:
            for row in loaded.plain_rows(rows):
                content.update(json.dumps(row, default=_stable, skipkeys=True).encode())
        except Exception as error:
            raise loaded.failed(self.name, error) from error
        return content.hexdigest()


def _stable(value: Any) -> Any:
    """A stand-in for what JSON cannot hold, free of the memory address that most objects print."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    text = str(value)
    return text if isinstance(value, bytes) or " at 0x" not in text else type(value).__name__
