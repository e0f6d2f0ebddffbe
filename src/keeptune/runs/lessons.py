"""`lessons.json`: what a run and those before it taught, so that a later run can protect and measure it."""

from typing import Any

from keeptune.runs.records import FORMAT, Lesson, Record

LESSONS_FILE = "lessons.json"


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


class StoredLesson(Record):
    """A private one is stored without tokens, and a later run reads its data again."""

    data: str
    digest: str
    reading: dict[str, Any]  # the settings that the data was read and split with
    held_out: bool  # its probe was rows of the data
    private: bool = False  # made with --no-text, so no later run stores or shows its rows either
    figures: Lesson | None = None  # None if its learning was not measured
    rows: list[StoredTokens] = []  # a sample of those trained on
    probe: list[StoredItem] = []
    probe_digests: list[int] = []


class Lessons(Record):
    format: int = FORMAT
    lessons: list[StoredLesson]  # the first stage's first
