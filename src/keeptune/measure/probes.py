"""Probes: fixed samples of rows, tokenised once and scored before and after."""

import hashlib
import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.resources import as_file, files

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.digests import content_digest
from keeptune.inputs.encode import Encoder, Tokens, document
from keeptune.inputs.facts import as_probe
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Choice, Cloze, Content, Row, Skipped, Text
from keeptune.inputs.updates import OUTDATED
from keeptune.inputs.windows import windows
from keeptune.runs.records import BUILTIN_PREFIX, Role
from keeptune.seeds import keyed_seed

FEWEST_ITEMS = 10
# Built-in rows are short, and are read whole whatever --max-length is, so that runs compare.
BUILTIN_LENGTH = 512
_BUILTIN = "prose", "facts", "code", "arithmetic", "languages"
_MOST_TARGETS, _STRETCH = 1024, 32


class NothingToMeasure(InputError):
    """No row of a file can be scored."""


@dataclass(frozen=True)
class Item:
    line: int
    parts: list[Tokens]  # a document's windows, or else one sequence
    has_answer: bool = False
    choices: list[Tokens] = field(default_factory=list)  # all of them, the right one included
    gold: int = 0
    # Its row, for a model that renders it otherwise. Stored hashes are of the tokens alone.
    content: Content | None = field(default=None, repr=False, compare=False)

    @property
    def sequences(self) -> list[Tokens]:
        return self.choices or self.parts

    @property
    def cost(self) -> int:
        return sum(map(len, self.sequences))


@dataclass(frozen=True)
class Probe:
    name: str
    role: Role
    items: list[Item]
    builtin: bool = False
    digests: frozenset[int] = frozenset()  # of every row of its file, sampled or not
    skipped: list[Skipped] = field(default_factory=list)
    private: bool = False  # its text is never stored or shown
    unmeasured: float = 0.0  # the share of its file's rows that are skipped
    longest: Row | None = None  # of its file's documents, sampled or not
    read_to: int | None = None  # the last position read, where its documents and the context go on

    @property
    def cost(self) -> int:
        return sum(item.cost for item in self.items)

    def head(self, tokens: int) -> "Probe":
        """Its first items, which are as random a sample as the whole."""
        count = spent = 0
        while count < len(self.items) and spent < tokens:
            spent += self.items[count].cost
            count += 1
        return replace(self, items=self.items[:count])


def probe_key(probe: Probe) -> str:
    """A hash of what it scores. Stored studies hold it, so it must not change."""
    content = [(item.gold, [(one.ids, one.trained) for one in item.sequences]) for item in probe.items]
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def tokens_of(probes: Iterable[Probe]) -> list[int]:
    sequences = (sequence for probe in probes for item in probe.items for sequence in item.sequences)
    return sorted({token for sequence in sequences for token in sequence.ids})


def file_probe(
    name: str, role: Role, reader: Reader, encoder: Encoder, max_length: int, tokens: int, room: int = 0
) -> Probe:
    """A row to keep that has an answer is read whole up to `room`, where that is more than `max_length`."""
    digests: set[int] = set()
    skipped: list[Skipped] = []
    read = tried = most = 0
    longest = None

    def keyed_rows() -> Iterator[tuple[int, Row]]:
        nonlocal read, most, longest
        for row in reader:
            if isinstance(row, Skipped):
                skipped.append(row)
                continue
            read += 1
            if isinstance(row.content, Text) and len(row.content.text) > most:
                longest, most = row, len(row.content.text)
            digest = content_digest(as_probe(row.content))
            # Copies of one row must not come together, or they could fill the sample.
            yield keyed_seed(digest, row.line if digest in digests else 0), row
            digests.add(digest)
            if role == "keep":  # replaying a fact's document would teach what is being measured
                digests.add(content_digest(row.content))

    def items(rows: list[tuple[int, Row]]) -> Iterator[Item]:
        nonlocal tried
        for _, row in rows:
            tried += 1
            try:
                yield item_of(as_probe(row.content), row.line, encoder, max_length, room * (role == "keep"))
            except UnusableRow as error:
                skipped.append(Skipped(row.file, row.line, str(error)))

    # Every item takes at least two tokens, which bounds the rows worth holding.
    candidates = heapq.nsmallest(tokens // 2 + FEWEST_ITEMS, keyed_rows(), key=lambda keyed: keyed[0])
    unread, faulty = len(skipped), sum(row.reason != OUTDATED for row in skipped)
    sample = _sample(items(candidates), tokens, max_length)
    if not sample:
        first = skipped[0] if skipped else None
        cause = f"Line {first.line}: {first.reason}." if first else "Give a file that has rows."
        raise NothingToMeasure(f"{reader.name} has nothing to measure. {cause}")
    # Rows are tokenised only until the sample is full, so those that were tried stand for the rest.
    unmeasured = (faulty + read * (len(skipped) - unread) / tried) / (faulty + read)
    return Probe(
        name,
        role,
        sample,
        digests=frozenset(digests),
        skipped=skipped,
        unmeasured=unmeasured,
        longest=longest,
    )


def held_out_probe(name: str, corpus: Corpus, rows: Sequence[int], max_length: int, tokens: int) -> Probe:
    encoder = corpus.encoder

    def item(row: int) -> Item:
        line, encoded = int(corpus.rows[row]["line"]), corpus.tokens(row)
        if not corpus.rows[row]["document"]:
            return Item(line, [encoded.cut(0, max_length)], has_answer=True)
        # Scored like any text: without the end token that training adds.
        added = encoded.ids[-1:] == encoder.end and len(encoded) > 2
        return Item(line, windows(encoded.cut(0, len(encoded) - added), max_length, encoder.prefix))

    digests = frozenset(int(corpus.rows[row]["digest"]) for row in rows)
    return Probe(name, "learn", _sample(map(item, rows), tokens, max_length), digests=digests)


def builtin_probes(encoder: Encoder, context_length: int, tokens: int) -> list[Probe]:
    """Model-written texts that ship with the package. No protection ever sees them."""
    if encoder.labels:
        return []
    length = min(BUILTIN_LENGTH, context_length)
    probes = []
    for name in (*_BUILTIN, "instructions") if encoder.template else _BUILTIN:
        with builtin_rows(name) as reader:
            try:
                probe = file_probe(BUILTIN_PREFIX + name, "keep", reader, encoder, length, tokens)
            except InputError:
                progress.warn(f"The built-in {name} are not measured: {length} tokens leave them no room.")
                continue
        probes.append(replace(probe, builtin=True, skipped=[], unmeasured=0.0))
    return probes


@contextmanager
def builtin_rows(name: str) -> Iterator[Reader]:
    with as_file(files("keeptune.measure") / "builtin" / f"{name}.jsonl") as path:
        yield Reader(path)


def item_of(content: Content, line: int, encoder: Encoder, max_length: int, room: int = 0) -> Item:
    room = max(room, max_length)
    fitted = partial(last_tokens, max_length=room, prefix=encoder.prefix)
    match content:
        case Text() if not encoder.labels:
            item = Item(line, windows(document(encoder.texts([content.text])[0]), max_length, encoder.prefix))
        case Cloze():
            item = Item(line, [fitted(encoder.for_training(content))], has_answer=True)
        case Choice() if not encoder.labels:
            choices = [fitted(encoder.continuation(content.query, choice)) for choice in content.choices]
            item = Item(line, [choices[content.gold]], True, choices, content.gold)
        case _:
            whole = encoder.for_training(content)
            item = Item(line, [thinned(whole.cut(0, room), max_length)], has_answer=True)
            if any(whole.trained) and not any(item.parts[0].trained):
                raise UnusableRow(
                    f"its prompt leaves no room for the answer; it needs --max-length {len(whole)}"
                )
    if not all(any(sequence.trained) for sequence in item.sequences):
        raise UnusableRow("no token of it can be scored; give it more text")
    return replace(item, content=content)


def thinned(tokens: Tokens, max_length: int) -> Tokens:
    """Only even stretches of a long row are scored, or its logits would not fit in memory."""
    targets = [index for index, mark in enumerate(tokens.trained) if mark]
    every = math.ceil(len(targets) / max(_MOST_TARGETS, max_length))
    scored = {index for place, index in enumerate(reversed(targets)) if place // _STRETCH % every == 0}
    return Tokens(tokens.ids, [index in scored for index in range(len(tokens))]) if every > 1 else tokens


def last_tokens(tokens: Tokens, max_length: int, prefix: list[int]) -> Tokens:
    """Where the answer is at the end, it is the start that gives way."""
    if len(tokens) <= max_length:
        return tokens
    return tokens.cut(len(tokens) - max_length + len(prefix), len(tokens), prefix)


def _sample(candidates: Iterable[Item], tokens: int, max_length: int) -> list[Item]:
    """Spend the tokens on many rows before long ones: every first window, then every second."""
    whole: list[Item] = []
    spent = 0
    for item in candidates:
        # Rows that are given more room must not leave too few for an interval.
        cost = sum(min(len(one), max_length) for one in item.choices or item.parts[:1])
        if whole and spent + cost > tokens:
            return [replace(item, parts=item.parts[:1]) for item in whole]
        whole.append(item)
        spent += cost
    depths = [1] * len(whole)
    later = sorted((depth, index) for index, item in enumerate(whole) for depth in range(1, len(item.parts)))
    for depth, index in later:
        spent += len(whole[index].parts[depth])
        if spent > tokens:
            break
        depths[index] = depth + 1
    sample = [replace(item, parts=item.parts[:depth]) for item, depth in zip(whole, depths, strict=True)]
    if len(sample) < FEWEST_ITEMS <= sum(depths):
        # Too few documents to resample, so their windows stand in for them.
        return [replace(item, parts=[part]) for item in sample for part in item.parts]
    return sample
