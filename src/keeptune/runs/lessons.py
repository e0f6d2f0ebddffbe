"""`lessons.json`: what a run and those before it taught, so that a later run can protect and measure it."""

from collections.abc import Sequence
from typing import Any

from keeptune.runs.atomic import write_text
from keeptune.runs.cache import digest_of
from keeptune.runs.folder import RunFolder, hashed
from keeptune.runs.kept import keep, kept
from keeptune.runs.records import FORMAT, Lesson, Record

LESSONS_FILE = "lessons.json"
_NO_TOKENS: dict[str, Any] = {"rows": [], "probe": [], "probe_digests": []}


class StoredTokens(Record):
    ids: list[int]
    trained: list[bool]
    digest: int = 0  # of the row's content


class StoredItem(Record):
    line: int
    parts: list[StoredTokens]
    has_answer: bool = False
    choices: list[StoredTokens] = []
    gold: int = 0


class StoredSource(Record):
    name: str  # without its folders
    digest: str
    weight: float = 1


class StoredLesson(Record):
    """Whole, it lies in the user's cache. The run folder's has no tokens, paths or system prompt."""

    data: str
    digest: str
    reading: dict[str, Any]  # the settings that the data was read and split with
    held_out: bool  # its probe was rows of the data
    trained_on: bool = False  # its probe is part of the text that it was taught, and that is not replayed
    private: bool = False  # made with --no-text, so its rows are stored nowhere, and no later run shows them
    figures: Lesson | None = None  # None if its learning was not measured
    sources: list[StoredSource] = []
    key: str | None = None  # of the whole lesson, in the cache
    rows_kept: bool = False  # that has rows
    paths: list[str] = []  # where the sources were last seen
    rows: list[StoredTokens] = []  # a sample of those trained on
    probe: list[StoredItem] = []
    probe_digests: list[int] = []


class Lessons(Record):
    format: int = FORMAT
    lessons: list[StoredLesson]  # the first stage's first


def save_lessons(folder: RunFolder, lessons: Sequence[StoredLesson], with_rows: bool) -> None:
    stored = Lessons(lessons=[_left_in_folder(lesson, with_rows) for lesson in lessons])
    write_text(folder.path / LESSONS_FILE, stored.model_dump_json())


def made_whole(lesson: StoredLesson) -> StoredLesson:
    """With what the cache has of it, if anything."""
    if lesson.rows or not (lesson.key and (text := kept(lesson.key))):
        return lesson
    return StoredLesson.model_validate_json(text).model_copy(update={"figures": lesson.figures})


def _left_in_folder(lesson: StoredLesson, with_rows: bool) -> StoredLesson:
    if lesson.private:
        lesson = lesson.model_copy(update=_NO_TOKENS)
    # Without its figures it is the same after every later stage, and so is kept once.
    text = lesson.model_dump_json(exclude={"figures", "key", "rows_kept"})
    keep(key := digest_of(text), text)
    lesson = lesson.model_copy(update={"key": key, "rows_kept": bool(lesson.rows)})
    if with_rows and not lesson.private:
        return lesson
    reading = lesson.reading | {"system": hashed(lesson.reading["system"])}
    return lesson.model_copy(update=_NO_TOKENS | {"paths": [], "reading": reading})
