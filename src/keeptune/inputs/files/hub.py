"""Data sets that the `datasets` library loads: hub ids, folders from `save_to_disk`, and streamed ones."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from keeptune import progress
from keeptune.errors import InputError, first_line
from keeptune.inputs.files import formats, loaded

_NAME = r"[A-Za-z0-9][\w.-]*"
_HUB_ID = re.compile(
    rf"(?P<prefix>hf:)?(?P<repository>(?:{_NAME}/)?{_NAME})"
    r"(?:(?::(?P<config>[\w.-]+))?:(?P<split>[\w.+-]+(?:\[[\d:%-]*\])?))?"
)
_FILE_ENDINGS = formats.DATA | formats.TEXT | formats.PICKLES

_STREAMED_FILE = "rows.jsonl"


@dataclass(frozen=True)
class HubId:
    repository: str
    config: str | None
    split: str | None


def parse_id(text: str) -> HubId | None:
    """None for what is likelier a mistyped path, which should fail at once and not after a look-up."""
    match = _HUB_ID.fullmatch(text)
    if not match:
        return None
    repository = match["repository"]
    owner, _, name = repository.rpartition("/")
    # Any ending of letters counts, since the typo may be in the extension. Versions such as v1.0 do not.
    like_a_file = formats.extension(Path(name)) in _FILE_ENDINGS or re.search(r"\.[A-Za-z]{2,7}$", name)
    if not match["prefix"] and (not owner or like_a_file or os.path.lexists(owner)):
        return None
    return HubId(repository, match["config"], match["split"])


def load(hub_id: HubId, name: str) -> Any:
    """The library has dropped loading scripts, so nothing from the hub is run."""
    import datasets
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    if os.path.lexists(hub_id.repository):
        raise InputError(
            f"{name}: the local folder {hub_id.repository} would be read in place of the hub's data set. "
            "Run from another folder."
        )
    try:
        builder = datasets.load_dataset_builder(hub_id.repository, hub_id.config)
        if not isinstance(builder, WebDataset):
            builder.download_and_prepare()
            return builder.as_dataset(split=hub_id.split)
    except Exception as error:  # Network, access, config and file errors share no base class.
        _blame_hub(error, hub_id, f"{name}: no such file, and")
        cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        raise InputError(
            f"{name}: no such file, and it could not be loaded from the Hugging Face hub ({cause}). "
            "Check the path or the id; write OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT to choose a part."
        ) from None
    raise InputError(
        f"{name} is a WebDataset, whose archives can hold pickles, which keeptune never loads. "
        "Export its rows as JSONL or Parquet."
    )


def _blame_hub(error: Exception, hub_id: HubId, opening: str) -> None:
    from keeptune import hub  # its client is slow to import, and reading a file does not need it

    if isinstance(error, OSError):
        hub.require_data_set(hub_id.repository, opening)


def is_saved(folder: Path) -> bool:
    one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return one_split or (folder / "dataset_dict.json").is_file()


def load_saved(folder: Path, name: str) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(
            f"{name} is not a readable saved data set ({first_line(error)}). Save it again."
        ) from None


def choose_split(splits: Mapping[str, Any], name: str) -> tuple[Any, list[str]]:
    """The train split, or the only one, and a note on the others."""
    names = [str(split) for split in splits]
    if len(names) == 1:
        return next(iter(splits.values())), []
    if "train" not in names:
        raise InputError(
            f"{name} has no train split, only {', '.join(names) or 'none'}. "
            "Choose one: for a hub id, write OWNER/NAME:SPLIT."
        )
    others = ", ".join(split for split in names if split != "train")
    return splits["train"], [f"{name}: read the train split and not {others}."]


class NotFetched(Exception):
    """The rows are not in the cache, and `fetch` is off."""


def streamed_file(source: str, rows: int, fetch: bool = True) -> Path:
    """The first rows of a hub data set, or of a folder laid out like one, streamed once into the cache."""

    from keeptune.runs.cache import cached  # it imports pyarrow, which reading a text file does not need

    def write(folder: Path) -> None:
        if not fetch:
            raise NotFetched
        folder.mkdir()
        with (
            (folder / _STREAMED_FILE).open("w", encoding="utf-8") as file,
            progress.bar(f"Streaming rows of {source}", rows) as advance,
        ):
            for row in islice(_stream(source), rows):
                file.write(json.dumps(row, default=str) + "\n")
                advance(1)

    return cached("stream", [_identity(source), rows], write) / _STREAMED_FILE


def _identity(source: str) -> object:
    """A folder is too large to hash, so the sizes and times of its files stand for it."""
    if not Path(source).is_dir():
        return source
    files = (path for path in sorted(Path(source).resolve().rglob("*")) if path.is_file())
    return [[str(path), path.stat().st_size, path.stat().st_mtime_ns] for path in files]


def _stream(source: str) -> Iterator[Any]:
    import datasets
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    local = Path(source).is_dir()
    where = HubId(source, None, None) if local else parse_id(source)
    if where is None:
        raise InputError(f"{source} cannot be streamed. Give a hub id or a folder, or remove stream_rows.")
    try:
        builder = datasets.load_dataset_builder(where.repository, where.config)
        if isinstance(builder, WebDataset):
            raise ValueError("it is a WebDataset, whose archives can hold pickles")
        yield from loaded.plain_rows(builder.as_streaming_dataset(split=where.split or "train"))
    except Exception as error:  # Network, access, config and file errors share no base class.
        if not local:
            _blame_hub(error, where, f"{source} could not be streamed:")
        raise InputError(
            f"{source} could not be streamed ({first_line(error)}). Check the id and the connection, or "
            "give a file with --data NAME=FILE."
        ) from None
