"""The first rows of a data set that is too large to download, streamed once into the cache."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from keeptune import progress
from keeptune.errors import InputError, first_line
from keeptune.inputs.files import hub, loaded
from keeptune.runs.cache import cached

_FILE = "rows.jsonl"


class NotFetched(Exception):
    pass


def streamed_file(source: str, rows: int, fetch: bool = True) -> Path:
    """`source` is a hub id, or a folder laid out like a data set on the hub."""

    def write(folder: Path) -> None:
        if not fetch:
            raise NotFetched
        folder.mkdir()
        with (
            (folder / _FILE).open("w", encoding="utf-8") as file,
            progress.bar(f"Streaming rows of {source}", rows) as advance,
        ):
            for row in islice(_rows(source), rows):
                file.write(json.dumps(row, default=str) + "\n")
                advance(1)

    return cached("stream", [_identity(source), rows], write) / _FILE


def _identity(source: str) -> object:
    """A folder is too large to hash, so the sizes and times of its files stand for it."""
    if not Path(source).is_dir():
        return source
    files = (path for path in sorted(Path(source).resolve().rglob("*")) if path.is_file())
    return [[str(path), path.stat().st_size, path.stat().st_mtime_ns] for path in files]


def _rows(source: str) -> Iterator[Any]:
    import datasets
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    local = Path(source).is_dir()
    where = hub.HubId(source, None, None) if local else hub.parse_id(source)
    if where is None:
        raise InputError(f"{source} cannot be streamed. Give a hub id or a folder, or remove stream_rows.")
    try:
        builder = datasets.load_dataset_builder(where.repository, where.config)
        if isinstance(builder, WebDataset):
            raise ValueError("it is a WebDataset, whose archives can hold pickles")
        yield from loaded.plain_rows(builder.as_streaming_dataset(split=where.split or "train"))
    except Exception as error:  # Network, access, config and file errors share no base class.
        raise InputError(
            f"{source} could not be streamed ({first_line(error)}). Check the id and the connection, or "
            "give a file with --data NAME=FILE."
        ) from None
