"""A source tokenised once into the cache and memory-mapped from there, and its held-out split."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from keeptune import progress
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.files import formats
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import (
    Conversation,
    Labelled,
    Preference,
    Row,
    Skipped,
    Text,
    chosen_alone,
    content_digest,
    text_digest,
)
from keeptune.runs.cache import cache_folder, read_cached

# Part of the cache key. Raise it when rows are read, rendered or stored differently.
_LAYOUT = 3
_ROW = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i8"),
        ("rejected", "<i8"),  # the length of a pair's second sequence, which follows the first; or 0
        # A pair cannot be cut, so for it both of these are the last target of its longer sequence.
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

# What limits a split. Each rule includes those before it. A resumed run keeps the rule it began with.
Rule = Literal["rows", "tokens", "documents"]

_ROW_SHARE = 0.1
# Rows differ in length, so a random tenth of them may have somewhat over a tenth of the tokens.
_TOKEN_SHARE = 0.15
_FEWEST_ROWS_TO_SPLIT = 5
_FEWEST_TEXTS_IN_A_FILE = 10
_MOST_GROUPS = 4096
# Enough for an interval even where a few long rows would fill the probe.
_ROWS_WANTED = 32


class Corpus:
    """Stores whole rows. They are cut to a length later, so one cache entry serves every length."""

    def __init__(self, reader: Reader, encoder: Encoder, pairs: bool = False) -> None:
        """Without `pairs`, a preference pair is stored as its prompt and its chosen answer."""
        self.name = reader.name
        self.encoder = encoder
        self.grouped = bool(reader.options.group_by)
        self.whole = reader.whole
        data = [self.name, reader.digest(), reader.options, reader.listing(), pairs]
        key = [_LAYOUT, version("keeptune"), *data, encoder.fingerprint()]
        read_cached("tokens", key, lambda folder: _write(folder, reader, encoder, pairs), self._open)

    def _open(self, folder: Path) -> None:
        """Everything is read or mapped here, so the entry may be evicted during the run."""
        about = json.loads((folder / "about.json").read_bytes())
        self.detected: str = about["detected"]
        self.notes: list[str] = about["notes"]
        self.files: list[str] = about["files"]
        self.vocabulary: list[int] = about["vocabulary"]  # the token ids that occur
        self.conversations: int = about["conversations"]
        self.pairs: int = about["pairs"]  # the rows that are stored with a rejected answer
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

    def rejected(self, row: int) -> Tokens:
        """A pair's prompt with its rejected answer."""
        start = int(self.rows[row]["start"] + self.rows[row]["length"])
        part = slice(start, start + int(self.rows[row]["rejected"]))
        return Tokens(self._ids[part].tolist(), self._trained[part].tolist())

    def targets(self, row: int) -> int:
        """The tokens that carry loss, in both answers of a pair."""
        start, length, rejected = (int(self.rows[row][name]) for name in ("start", "length", "rejected"))
        return int(self._trained[start : start + length + rejected].sum())

    def mixture(self) -> str | None:
        """Why it cannot be trained on, if only some of its rows are pairs."""
        if not 0 < self.pairs < len(self):
            return None
        other = self.rows[self.rows["rejected"].argmin()]
        return (
            f"Of the {len(self):,} rows of {self.name}, {self.pairs:,} are preference pairs for DPO, "
            f"and the others are not, such as {self.files[other['file']]}, line {other['line']}. Tune on "
            "the others first and then tune that run on the pairs, or give --chosen-only to train on all "
            "of them without the rejected answers."
        )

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
    """Zeros in a temporary file, for arrays with an entry per row."""
    if length <= _ROWS_PER_CHUNK:
        return np.zeros(length, dtype)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        # Written out, not sparse: writing to a hole in a mapped file on a full disk kills the process.
        for first in range(0, length, _ROWS_PER_CHUNK):
            file.write(np.zeros(min(_ROWS_PER_CHUNK, length - first), dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r+", shape=length).view(np.ndarray)


def _mapped(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    return np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.zeros(0, dtype)


def _groups(reader: Reader) -> Iterator[list[Row | Skipped]]:
    """Rows in groups small enough for memory, and large enough for the tokenizer to use every core."""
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


def _encoded(
    reader: Reader, encoder: Encoder, pairs: bool
) -> Iterator[tuple[Row, NDArray[Any], NDArray[Any], Tokens | None] | Skipped]:
    """Each row with its ids, which of them are trained, and its rejected sequence."""
    for group in _groups(reader):
        contents = [row.content for row in group if isinstance(row, Row)]
        texts = [content.text for content in contents if isinstance(content, Text) and not encoder.labels]
        documents = iter(encoder.texts(texts))
        for row in group:
            if isinstance(row, Skipped):
                yield row
                continue
            try:
                rejected = None
                if isinstance(row.content, Text) and not encoder.labels:
                    ids = np.array(encoder.ended(next(documents)), "<i4")
                    trained = np.arange(len(ids)) > 0
                else:
                    if pairs and isinstance(row.content, Preference):
                        tokens, rejected = encoder.pair(row.content)
                    else:
                        tokens = encoder.for_training(row.content)
                    ids, trained = np.array(tokens.ids, "<i4"), np.array(tokens.trained, "?")
                if not trained.any():
                    raise UnusableRow("no token of it can carry loss; give it more text")
                yield row, ids, trained, rejected
            except UnusableRow as error:
                yield Skipped(row.file, row.line, str(error))


def _write(folder: Path, reader: Reader, encoder: Encoder, pairs: bool) -> None:
    folder.mkdir()
    files: dict[str, int] = {}
    seen = np.zeros(max(encoder.tokenizer.get_vocab().values()) + 1, bool)
    start = tokens = conversations = paired = halved = 0
    with (
        (folder / "ids").open("wb") as ids_file,
        (folder / "trained").open("wb") as trained_file,
        (folder / "rows").open("wb") as rows_file,
        (folder / "skipped.jsonl").open("w", encoding="utf-8") as skipped_file,
        progress.bar(f"Reading rows of {reader.name}", None) as advance,
    ):
        for encoded in _encoded(reader, encoder, pairs):
            advance(1)
            if isinstance(encoded, Skipped):
                skipped_file.write(json.dumps(asdict(encoded)) + "\n")
                continue
            row, ids, trained, rejected = encoded
            group = digest = content_digest(row.content)
            length, first, last = len(ids), int(trained.argmax()), len(ids) - 1 - int(trained[::-1].argmax())
            if rejected:
                # The pairs of one prompt often share answers, so they are held out together.
                group = text_digest(str(ids[:first].tolist()))
                first = last = max(last, rejected.last_target)
                ids, trained = (
                    np.append(ids, rejected.ids).astype("<i4"),
                    np.append(trained, rejected.trained),
                )
            group = text_digest(row.group) if row.group else group
            file = files.setdefault(row.file, len(files))
            is_document = isinstance(row.content, Text) and not encoder.labels
            record = start, length, len(ids) - length, first, last, file, row.line, digest, group, is_document
            rows_file.write(np.array(record, _ROW).tobytes())
            ids_file.write(ids.tobytes())
            trained_file.write(trained.tobytes())
            seen[ids[:-1] if encoder.labels else ids] = True
            start, tokens = start + len(ids), tokens + length
            conversations += isinstance(row.content, Conversation | Labelled) and not encoder.labels
            paired += bool(rejected)
            halved += isinstance(row.content, Preference) and not rejected
    about = {
        "detected": reader.detected,
        "notes": reader.notes + [chosen_alone(reader.name)] * bool(halved),
        "files": list(files),
        "vocabulary": np.flatnonzero(seen).tolist(),
        "conversations": conversations,
        "pairs": paired,
        "tokens": tokens,
    }
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")


@dataclass(frozen=True)
class HeldOut:
    groups: frozenset[int] = frozenset()  # none of their rows is trained on
    rows: tuple[int, ...] = ()  # the rows of those groups that duplicate no training row
    share: float = 0.0  # of the tokens, in all the rows of the groups


def hold_out(corpus: Corpus, max_length: int, probe_tokens: int, rule: Rule = "tokens") -> HeldOut:
    """Hold out whole groups until the probe is full, or the limit on rows or tokens is reached.

    A row in no group forms one with its duplicates. Groups are taken in the order of their digests, which is
    random, and the same for every seed and order of rows.
    """
    if len(corpus) < _FEWEST_ROWS_TO_SPLIT:
        return HeldOut()
    whole = _files_never_split(corpus) if rule == "documents" else np.zeros(len(corpus.files), bool)
    candidates, total = np.zeros(0, np.uint64), 0
    for _, rows in corpus.chunks():
        free = (rows["first_target"] < max_length) & ~_must_be_trained(rows, whole)
        candidates = np.union1d(candidates, rows["group"][free])[:_MOST_GROUPS]
        total += int(_trained_tokens(rows, max_length).sum())
    if len(candidates) < 2:
        return HeldOut()

    sizes, measured, lost = Counter[int](), Counter[int](), Counter[int]()
    named, barred = set[int](), set[int]()
    for _, rows in corpus.chunks():
        among = rows[np.isin(rows["group"], candidates)]
        named.update(among["group"][corpus.grouped & (among["group"] != among["digest"])].tolist())
        barred.update(among["group"][_must_be_trained(among, whole)].tolist())
        for row, tokens in zip(among, _trained_tokens(among, max_length).tolist(), strict=True):
            sizes[int(row["group"])] += 1
            measured[int(row["group"])] += min(int(row["length"]), max_length)
            lost[int(row["group"])] += tokens

    most_lost = total if rule == "rows" else _TOKEN_SHARE * total
    chosen: list[int] = []
    taken_rows = taken_measured = taken_lost = 0
    for group in (group for group in candidates.tolist() if group not in barred):
        if taken_measured >= probe_tokens and taken_rows >= _ROWS_WANTED:
            break
        if taken_rows + sizes[group] <= _ROW_SHARE * len(corpus) and taken_lost + lost[group] <= most_lost:
            chosen.append(group)
            taken_rows, taken_lost = taken_rows + sizes[group], taken_lost + lost[group]
            taken_measured += measured[group]
    if not chosen:
        # With --group-by the user asks for a group to be held out, however large they all are.
        small = [group for group in sizes if lost[group] <= most_lost and group not in barred]
        if not (small or named):
            return HeldOut()
        chosen = [min(small, key=sizes.__getitem__) if small else min(sorted(named), key=lost.__getitem__)]
    unseen = _unseen_rows(corpus, np.array(chosen, np.uint64), max_length)
    return HeldOut(frozenset(chosen), unseen, sum(lost[group] for group in chosen) / total)


def training_only_documents(corpus: Corpus) -> list[int]:
    """A random sample of the rows that the rule "documents" never holds out."""
    whole, by_digest = _files_never_split(corpus), dict[int, int]()
    for first, rows in corpus.chunks():
        places = np.flatnonzero(_must_be_trained(rows, whole))
        by_digest |= zip(rows["digest"][places].tolist(), (first + places).tolist(), strict=True)
        by_digest = dict(sorted(by_digest.items())[:_MOST_GROUPS])
    return list(by_digest.values())


def _files_never_split(corpus: Corpus) -> NDArray[Any]:
    """A document's content is in no other row, so only a file of many texts can have some held out."""
    counts = np.zeros(len(corpus.files), np.int64)
    for _, rows in corpus.chunks():
        counts += np.bincount(rows["file"], minlength=len(counts))
    kinds = formats.DOCUMENTS | formats.SOURCE
    documents = np.array([formats.extension(Path(file)) in kinds for file in corpus.files], bool)
    return corpus.whole | documents | (counts < _FEWEST_TEXTS_IN_A_FILE)


def _must_be_trained(rows: NDArray[Any], whole: NDArray[Any]) -> NDArray[Any]:
    return rows["document"] & whole[rows["file"]] & (rows["group"] == rows["digest"])


def _trained_tokens(rows: NDArray[Any], max_length: int) -> NDArray[Any]:
    fitting = np.minimum(rows["length"], max_length) * (rows["first_target"] < max_length)
    return np.where(rows["document"], rows["length"], fitting)


def _unseen_rows(corpus: Corpus, groups: np.ndarray, max_length: int) -> tuple[int, ...]:
    by_digest: dict[int, int] = {}
    for first, rows in corpus.chunks():
        for index in np.flatnonzero(np.isin(rows["group"], groups) & (rows["first_target"] < max_length)):
            by_digest.setdefault(int(rows["digest"][index]), first + int(index))
    # The same text can stand in two groups, one of them trained on.
    digests = np.fromiter(by_digest, np.uint64, len(by_digest))
    for _, rows in corpus.chunks():
        for digest in np.intersect1d(digests, rows["digest"][~np.isin(rows["group"], groups)]).tolist():
            by_digest.pop(digest, None)
    return tuple(by_digest[digest] for digest in sorted(by_digest))
