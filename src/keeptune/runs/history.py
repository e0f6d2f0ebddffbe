"""`lessons.json`: what a run and earlier ones trained on, so that a later run can protect and measure it."""

from typing import Any

from keeptune.runs.atomic import write_text
from keeptune.runs.cache import digest_of, keep, kept
from keeptune.runs.folder import RunFolder, hashed
from keeptune.runs.records import FORMAT, Record, StageSummary

HISTORY_FILE = "lessons.json"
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


class StoredStage(Record):
    """The full record lies in the user's cache. The run folder's has no tokens, paths or system prompt."""

    data: str
    digest: str
    reading: dict[str, Any]  # the settings that the data was read and split with
    held_out: bool  # its probe was rows of the data
    trained_on: bool = False  # its probe is training text
    passages: bool = False  # its documents were cut into passages, as `facts teach` does
    private: bool = False  # made with --no-text, so its rows are not kept, and no later run shows them
    figures: StageSummary | None = None  # None if its learning was not measured
    sources: list[StoredSource] = []
    key: str | None = None  # of the full record, in the cache
    rows_kept: bool = False  # the full record has rows
    replaced: list[int] = []  # the hashes of the tokens of rows that a later teaching revised
    superseded: bool = False  # all its rows were revised, so it lacks none
    paths: list[str] = []  # where the sources were last seen
    rows: list[StoredTokens] = []  # a sample of those trained on
    probe: list[StoredItem] = []
    probe_digests: list[int] = []


class StoredModel(Record):
    name: str  # a hub id with its commit, or a folder's short name
    digest: str
    four_bit: bool = False


class BaselineItem(Record):
    probe: str
    line: int
    losses: list[float]
    top: list[bool]
    right: bool | None = None
    checksum: int | None = None


class Baseline(Record):
    """How the model scored just before one stage. It has none of the user's text."""

    stage: int
    system: str | None  # hashed
    files: dict[str, str]  # the digest of each file to keep, by its probe's name
    items: list[BaselineItem]
    passed: dict[str, dict[str, bool]] = {}  # for each built-in prompt, by behaviour


class StoredHistory(Record):
    format: int = FORMAT
    lessons: list[StoredStage]  # the first stage first
    # A run stores these two only if they are not those of its own starting model.
    original: StoredModel | None = None  # that the anchor held it to
    baseline: Baseline | None = None


def save_history(folder: RunFolder, history: StoredHistory, with_rows: bool) -> None:
    lessons = [_for_folder(stage, with_rows) for stage in history.lessons]
    write_text(folder.path / HISTORY_FILE, history.model_copy(update={"lessons": lessons}).model_dump_json())


def with_cached_rows(stage: StoredStage) -> StoredStage:
    """The full record from the cache, if it is there."""
    if stage.rows or not (stage.key and (text := kept(stage.key))):
        return stage
    return StoredStage.model_validate_json(text).model_copy(update={"figures": stage.figures})


def _for_folder(stage: StoredStage, with_rows: bool) -> StoredStage:
    if stage.private:
        stage = stage.model_copy(update=_NO_TOKENS)
    # Without its figures it is the same after every later stage, so the cache holds it once.
    text = stage.model_dump_json(exclude={"figures", "key", "rows_kept"})
    keep(key := digest_of(text), text)
    stage = stage.model_copy(update={"key": key, "rows_kept": bool(stage.rows)})
    if with_rows and not stage.private:
        return stage
    reading = stage.reading | {"system": hashed(stage.reading["system"])}
    return stage.model_copy(update=_NO_TOKENS | {"paths": [], "reading": reading})
