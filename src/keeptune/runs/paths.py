"""Keeping the user's directories out of what a run stores."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Manifest, Record

R = TypeVar("R", bound=Record)


def local_path(name: str) -> Path | None:
    """None for a hub id, or the name of something in memory."""
    path = os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111 (pathlib raises for odd names)
    return Path(path) if name == path or (name and os.path.exists(path)) else None  # noqa: PTH110


def short_name(name: str) -> str:
    """A path's last part. Every run's model is named `model`, so that keeps its run's name too."""
    if not (path := local_path(name)):
        return name
    run = RunFolder(path.parent)
    return f"{run.path.name}/{path.name}" if run.started and path == run.model else path.name


def named_in(settings: dict[str, Any]) -> list[str]:
    """The settings that may be paths: a method's, the chat template, and the files in `--encoding`."""
    own = (value for table in settings.get("methods", {}).values() for value in table.values())
    encoded = re.findall(r"\s*([^,=]+)=", settings.get("encoding") or "")
    named = *encoded, settings.get("chat_template"), *own
    return [os.fspath(value) for value in named if isinstance(value, str | os.PathLike)]


def texts_in(value: object) -> list[str]:
    """Every string in a study's plan, where a path can be almost anywhere."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for one in value for text in texts_in(one)]
    return [value] if isinstance(value, str) else []


class Paths:
    """The files and folders that a job was given, however a message or a setting spells them."""

    def __init__(self, given: Iterable[object]) -> None:
        """Anything that is not a path, such as rows in memory, is ignored."""
        names = [os.fspath(one) for one in given if isinstance(one, str | os.PathLike)]
        self._short = {
            spelling: short_name(name)
            for name in names
            if (path := local_path(name))
            for spelling in (name.rstrip("/"), str(Path(name)), str(path), str(path.resolve()))
            if Path(spelling).name not in ("", "..", "~", spelling)
        }
        spellings = "|".join(map(re.escape, sorted(self._short, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![\w/])(?:{spellings})(?![\w-])")

    def shortened(self, value: Any) -> Any:
        """A copy with short names in every string that it holds."""
        if isinstance(value, dict):
            return {key: self.shortened(one) for key, one in value.items()}
        if isinstance(value, list):
            return [self.shortened(one) for one in value]
        if isinstance(value, str) and self._short:
            return self._pattern.sub(lambda found: self._short[found[0]], value)
        return value

    def out_of(self, record: R) -> R:
        return record.model_validate(self.shortened(record.model_dump()))

    def requested(self, folder: RunFolder, requested: dict[str, Any]) -> dict[str, Any]:
        """Shortened, unless `folder` is of release 0.1, which stored whole paths."""
        begun = folder.manifest().requested if folder.used else {}
        as_begun = {key: one for key, one in requested.items() if begun.get(key) == one}
        return self.shortened(requested) | as_begun

    def manifest_for(self, folder: RunFolder, manifest: Manifest) -> Manifest:
        requested, settings = self.requested(folder, manifest.requested), self.shortened(manifest.settings)
        return manifest.model_copy(update={"requested": requested, "settings": settings})
