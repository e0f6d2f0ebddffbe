"""A source tokenised once into the cache, and mapped from there, so memory does not grow with it."""

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from keeptune import progress
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.digests import content_digest, text_digest
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Conversation, Labelled, Preference, Row, Skipped, Text
from keeptune.runs.cache import cache_folder, read_cached

# Part of the cache key. Raise it when rows are read, rendered or stored differently.
_LAYOUT = 2
_ROW = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i8"),
        ("first_target", "<i8"),
        ("last_target", "<i8"),
        ("file", "<i4"),
        ("line", "<i8"),
        ("digest", "<u8"),
        ("group", "<u8"),  # the digest again, for a row in no group
        ("document", "?"),
    ]
)
_ROWS_PER_CHUNK = 1 << 16
_ROWS_PER_CALL = 1024
_CHARACTERS_PER_CALL = 1 << 19


class Corpus:
    """Whole rows: cutting them to a length comes later, so one cache entry serves every length."""

    def __init__(self, reader: Reader, encoder: Encoder) -> None:
        self.name = reader.name
        self.encoder = encoder
        key = [
            _LAYOUT,
            version("keeptune"),
            self.name,
            reader.digest(),
            reader.options,
            reader.listing(),
            encoder.fingerprint(),
        ]
        read_cached("tokens", key, lambda folder: _write(folder, reader, encoder), self._open)

    def _open(self, folder: Path) -> None:
        """All is read or mapped now, so the entry may be evicted while the run goes on."""
        about = json.loads((folder / "about.json").read_bytes())
        self.detected: str = about["detected"]
        self.notes: list[str] = about["notes"]
        self.files: list[str] = about["files"]
        self.vocabulary: list[int] = about["vocabulary"]  # the token ids that occur
        self.conversations: int = about["conversations"]
        self.pairs: int = about["pairs"]  # of which the tokens are the prompt's and the chosen answer's
        self.total_tokens: int = about["tokens"]
        self.rows = _mapped(folder / "rows", _ROW)
        self._ids = _mapped(folder / "ids", "<i4")
        self._trained = _mapped(folder / "trained", "?")
        self._skipped = _mapped(folder / "skipped.jsonl", np.uint8)

    def __len__(self) -> int:
        return len(self.rows)

    def tokens(self, row: int, start: int = 0, end: int | None = None) -> Tokens:
        offset, length = int(self.rows[row]["start"]), int(self.rows[row]["length"])
        part = slice(offset + start, offset + (length if end is None else min(end, length)))
        return Tokens(self._ids[part].tolist(), self._trained[part].tolist())

    def chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """The table of rows in parts, each with the index of its first row."""
        for first in range(0, len(self), _ROWS_PER_CHUNK):
            yield first, self.rows[first : first + _ROWS_PER_CHUNK]

    def skipped(self) -> Iterator[Skipped]:
        for line in re.finditer(rb".+", self._skipped.data):
            yield Skipped(**json.loads(line[0]))

    def sorted_column(self, name: str) -> NDArray[Any]:
        column = disk_array(len(self), _ROW[name])
        column[:] = self.rows[name]
        column.sort()
        return column

    def duplicates(self) -> int:
        """Rows that repeat an earlier one."""
        digests = self.sorted_column("digest")
        parts = (digests[first : first + _ROWS_PER_CHUNK + 1] for first, _ in self.chunks())
        return sum(int((part[1:] == part[:-1]).sum()) for part in parts)

    def count_among(self, digests: frozenset[int]) -> int:
        wanted = np.fromiter(digests, np.uint64, len(digests))
        return sum(int(np.isin(rows["digest"], wanted).sum()) for _, rows in self.chunks())


def disk_array(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Zeros in a nameless file, for arrays with an entry per row."""
    if length <= _ROWS_PER_CHUNK:
        return np.zeros(length, dtype)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        # Written out, since a full disk kills the process that fills a hole in a mapped file.
        for first in range(0, length, _ROWS_PER_CHUNK):
            file.write(np.zeros(min(_ROWS_PER_CHUNK, length - first), dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r+", shape=length).view(np.ndarray)


def _mapped(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    return np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.zeros(0, dtype)


def _groups(reader: Reader) -> Iterator[list[Row | Skipped]]:
    """Rows in groups small enough to hold, and large enough for the tokenizer to use every core."""
    group: list[Row | Skipped] = []
    characters = 0
    for row in reader:
        group.append(row)
        if isinstance(row, Row):
            characters += len(row.content.text if isinstance(row.content, Text) else str(row.content))
        if len(group) >= _ROWS_PER_CALL or characters >= _CHARACTERS_PER_CALL:
            yield group
            group, characters = [], 0
    yield group


def _encoded(reader: Reader, encoder: Encoder) -> Iterator[tuple[Row, NDArray[Any], NDArray[Any]] | Skipped]:
    for group in _groups(reader):
        contents = [row.content for row in group if isinstance(row, Row)]
        texts = [content.text for content in contents if isinstance(content, Text) and not encoder.labels]
        documents = iter(encoder.texts(texts))
        for row in group:
            if isinstance(row, Skipped):
                yield row
                continue
            try:
                if isinstance(row.content, Text) and not encoder.labels:
                    ids = np.array(encoder.ended(next(documents)), "<i4")
                    trained = np.arange(len(ids)) > 0
                else:
                    tokens = encoder.for_training(row.content)
                    ids, trained = np.array(tokens.ids, "<i4"), np.array(tokens.trained, "?")
                if not trained.any():
                    raise UnusableRow("no token of it can carry loss; give it more text")
                yield row, ids, trained
            except UnusableRow as error:
                yield Skipped(row.file, row.line, str(error))


def _write(folder: Path, reader: Reader, encoder: Encoder) -> None:
    folder.mkdir()
    files: dict[str, int] = {}
    seen = np.zeros(max(encoder.tokenizer.get_vocab().values()) + 1, bool)
    tokens = conversations = pairs = 0
    with (
        (folder / "ids").open("wb") as ids_file,
        (folder / "trained").open("wb") as trained_file,
        (folder / "rows").open("wb") as rows_file,
        (folder / "skipped.jsonl").open("w", encoding="utf-8") as skipped_file,
        progress.bar(f"Reading rows of {reader.name}", None) as advance,
    ):
        for encoded in _encoded(reader, encoder):
            advance(1)
            if isinstance(encoded, Skipped):
                skipped_file.write(json.dumps(asdict(encoded)) + "\n")
                continue
            row, ids, trained = encoded
            digest = content_digest(row.content)
            group = text_digest(row.group) if row.group else digest
            first, last = trained.argmax(), len(ids) - 1 - trained[::-1].argmax()
            file = files.setdefault(row.file, len(files))
            record = (
                tokens,
                len(ids),
                first,
                last,
                file,
                row.line,
                digest,
                group,
                isinstance(row.content, Text) and not encoder.labels,
            )
            rows_file.write(np.array(record, _ROW).tobytes())
            ids_file.write(ids.tobytes())
            trained_file.write(trained.tobytes())
            seen[ids[:-1] if encoder.labels else ids] = True
            tokens += len(ids)
            conversations += isinstance(row.content, Conversation | Labelled) and not encoder.labels
            pairs += isinstance(row.content, Preference)
    about = {
        "detected": reader.detected,
        "notes": reader.notes,
        "files": list(files),
        "vocabulary": np.flatnonzero(seen).tolist(),
        "conversations": conversations,
        "pairs": pairs,
        "tokens": tokens,
    }
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")
