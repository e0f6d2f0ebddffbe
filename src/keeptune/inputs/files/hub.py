"""Data sets that the `datasets` library loads: hub ids, and folders from `save_to_disk`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import formats

_NAME = r"[A-Za-z0-9][\w.-]*"
_HUB_ID = re.compile(
    rf"(?P<prefix>hf:)?(?P<repository>(?:{_NAME}/)?{_NAME})"
    r"(?:(?::(?P<config>[\w.-]+))?:(?P<split>[\w.+-]+(?:\[[\d:%-]*\])?))?"
)
_FILE_ENDINGS = formats.DATA | formats.TEXT | formats.PICKLES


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
        cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        raise InputError(
            f"{name}: no such file, and it could not be loaded from the Hugging Face hub ({cause}). "
            "Check the path or the id; write OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT to choose a part."
        ) from None
    raise InputError(
        f"{name} is a WebDataset, whose archives can hold pickles, which keeptune never loads. "
        "Export its rows as JSONL or Parquet."
    )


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
