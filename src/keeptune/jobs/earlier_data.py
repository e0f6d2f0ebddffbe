"""Finding an earlier stage's data again. A file is taken only if its content is what that stage read."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.inputs.combined import Sources, open_sources, weighted_entries
from keeptune.inputs.reader import Reader, ReadOptions, Source
from keeptune.jobs.opened import Inputs
from keeptune.runs.folder import RunFolder
from keeptune.runs.lessons import StoredLesson
from keeptune.runs.paths import local_path


def earlier_sources(given: Sources | None) -> list[Source]:
    return [] if given is None else [source for source, _ in weighted_entries(given)]


def find_data(lesson: StoredLesson, run: RunFolder, inputs: Inputs) -> list[Source | None]:
    """Each source, if it was given, is where it was, or lies under its name in one of the usual folders."""
    options = ReadOptions(lesson.reading["columns"], strict=False)
    given = {Reader(source, options).digest(): source for source in inputs.earlier}
    new = filter(None, (local_path(reader.name) for reader, _ in inputs.data.sources()))
    folders = [Path.cwd(), *(path.parent for path in new), *run.path.absolute().parents[:2]]

    def find(name: str, digest: str) -> Source | None:
        if digest in given:
            return given[digest]
        places = [*map(Path, lesson.paths), *(folder / name for folder in folders)]
        for place in (place for place in dict.fromkeys(places) if place.name == Path(name).name):
            with suppress(InputError):
                if Reader(place, options).digest() == digest:
                    return place
        return None

    return [find(source.name, source.digest) for source in lesson.sources]


def open_again(lesson: StoredLesson, found: Sequence[Any]) -> Reader:
    places = {source.name: str(place) for source, place in zip(lesson.sources, found, strict=True)}
    # A file with an encoding of its own is stored by its short name.
    encoding = lesson.reading["encoding"] and re.sub(
        r"(?<![^,])[^,=/]+(?=[=/])", lambda name: places.get(name[0], name[0]), lesson.reading["encoding"]
    )
    weighted = [(place, source.weight) for source, place in zip(lesson.sources, found, strict=True)]
    return open_sources(
        weighted, ReadOptions(lesson.reading["columns"], lesson.reading["group_by"], encoding)
    )
