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
from keeptune.inputs.encode import Encoder, Tokens, document, window_bounds, windows
from keeptune.inputs.facts import OUTDATED, as_probe
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Choice, Cloze, Content, Preference, Row, Skipped, Text, content_digest
from keeptune.runs.records import BUILTIN_PREFIX, Role
from keeptune.seeds import keyed_seed

FEWEST_ITEMS = 10
# Built-in rows are short, and are read whole whatever --max-length is, so that runs compare.
BUILTIN_LENGTH = 512
_BUILTIN = "prose", "facts", "code", "arithmetic", "languages"
_MOST_TARGETS, _STRETCH = 1024, 32

_MIN_REACH = 2048
_CHARACTERS_PER_TOKEN = 16  # far more than any text has, so that a book need not be tokenised whole


class NothingToMeasure(InputError):
    """No row of a file can be scored."""


@dataclass(frozen=True)
class Item:
    line: int
    parts: list[Tokens]  # a document's windows, or else one sequence
    has_answer: bool = False
    choices: list[Tokens] = field(default_factory=list)  # all of them, the right one included
    gold: int = 0
    # The row, for a model that renders it differently. Stored hashes cover only the tokens.
    content: Content | None = field(default=None, repr=False, compare=False)
    pair: bool = field(default=False, repr=False)  # its choices are a chosen and a rejected answer

    @classmethod
    def of_pair(cls, line: int, chosen: Tokens, rejected: Tokens, max_length: int) -> "Item":
        if (needed := max(chosen.last_target, rejected.last_target) + 1) > max_length:
            raise UnusableRow(f"a pair is never cut, and this one needs --max-length {needed}")
        answers = [chosen.cut(0, max_length), rejected.cut(0, max_length)]
        return cls(line, answers[:1], True, answers, pair=True)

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
    longest: Row | None = None  # the longest document of its file, sampled or not
    read_to: int | None = None  # the last position read, if its documents and the context are longer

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
    """A hash of the tokens that it scores. Stored studies hold it, so it must not change."""
    content = [(item.gold, [(one.ids, one.trained) for one in item.sequences]) for item in probe.items]
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def tokens_of(probes: Iterable[Probe]) -> list[int]:
    sequences = (sequence for probe in probes for item in probe.items for sequence in item.sequences)
    return sorted({token for sequence in sequences for token in sequence.ids})


def file_probe(
    name: str,
    role: Role,
    reader: Reader,
    encoder: Encoder,
    max_length: int,
    tokens: int,
    room: int = 0,
    pairs: bool = False,
    window: int | None = None,
) -> Probe:
    """Sample about `tokens` of a file. A row with an answer may be `room` long, if that is more.

    With a `window`, documents are cut to that, and no row counts as longer in the sample.
    Without `pairs`, a preference pair is measured by its chosen answer alone.
    """
    digests: set[int] = set()
    skipped: list[Skipped] = []
    read = tried = most = 0
    longest = None
    window, room = window or max_length, max(room, max_length)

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
                if pairs and isinstance(row.content, Preference):
                    item = Item.of_pair(row.line, *encoder.pair(row.content), room)
                    yield replace(item, content=row.content)
                elif isinstance(content := as_probe(row.content), Text) or role == "keep":
                    yield item_of(content, row.line, encoder, window, room)
                else:
                    yield item_of(content, row.line, encoder, max_length, room, thins=False)
            except UnusableRow as error:
                skipped.append(Skipped(row.file, row.line, str(error)))

    # Every item takes at least two tokens, which bounds the rows worth holding.
    candidates = heapq.nsmallest(tokens // 2 + FEWEST_ITEMS, keyed_rows(), key=lambda keyed: keyed[0])
    unread, faulty = len(skipped), sum(row.reason != OUTDATED for row in skipped)
    sample = _sample(items(candidates), tokens, window)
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


def held_out_probe(
    name: str, corpus: Corpus, rows: Sequence[int], max_length: int, tokens: int, window: int | None = None
) -> Probe:
    encoder, window = corpus.encoder, window or max_length

    def item(row: int) -> Item:
        line, encoded = int(corpus.rows[row]["line"]), corpus.tokens(row)
        if corpus.rows[row]["rejected"]:
            return Item.of_pair(line, encoded, corpus.rejected(row), max_length)
        if not corpus.rows[row]["document"]:
            return Item(line, [encoded.cut(0, max_length)], has_answer=True)
        # Scored like any text: without the end token that training adds.
        added = encoded.ids[-1:] == encoder.end and len(encoded) > 2
        return Item(line, windows(encoded.cut(0, len(encoded) - added), window, encoder.prefix))

    digests = frozenset(int(corpus.rows[row]["digest"]) for row in rows)
    return Probe(name, "learn", _sample(map(item, rows), tokens, window), digests=digests)


def builtin_probes(encoder: Encoder, context_length: int, tokens: int) -> list[Probe]:
    """Model-written texts that ship with the package. No method ever trains on them."""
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


def item_of(
    content: Content, line: int, encoder: Encoder, max_length: int, room: int = 0, thins: bool = True
) -> Item:
    """An answer that is too long to score whole is thinned, or else cut, so that it can be generated."""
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
            if not thins and sum(whole.trained) > max(_MOST_TARGETS, max_length):
                room = max_length
            item = Item(line, [_thinned(whole.cut(0, room), max_length)], has_answer=True)
            if any(whole.trained) and not any(item.parts[0].trained):
                raise UnusableRow(
                    f"its prompt leaves no room for the answer; it needs --max-length {len(whole)}"
                )
    if not all(any(sequence.trained) for sequence in item.sequences):
        raise UnusableRow("no token of it can be scored; give it more text")
    return replace(item, content=content)


def _thinned(tokens: Tokens, max_length: int) -> Tokens:
    """Score only evenly spaced stretches of a long row, or its logits would not fit in memory."""
    targets = [index for index, mark in enumerate(tokens.trained) if mark]
    every = math.ceil(len(targets) / max(_MOST_TARGETS, max_length))
    scored = {index for place, index in enumerate(reversed(targets)) if place // _STRETCH % every == 0}
    return Tokens(tokens.ids, [index in scored for index in range(len(tokens))]) if every > 1 else tokens


def last_tokens(tokens: Tokens, max_length: int, prefix: list[int]) -> Tokens:
    """Cut from the start, since the answer is at the end."""
    if len(tokens) <= max_length:
        return tokens
    return tokens.cut(len(tokens) - max_length + len(prefix), len(tokens), prefix)


def _sample(candidates: Iterable[Item], tokens: int, max_length: int) -> list[Item]:
    """Spend the tokens on many rows before long ones: every row's first window, then every second window."""
    whole: list[Item] = []
    spent = 0
    for item in candidates:
        # Rows that are given more room must not leave too few for an interval.
        # A pair counts as one row, since its prompt is read once.
        counted = item.choices if item.choices and not item.pair else item.parts[:1]
        cost = sum(min(len(one), max_length) for one in counted)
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


@dataclass(frozen=True)
class LongContext:
    """Scores long documents at their real positions, since a model can break only far into its context."""

    encoder: Encoder
    max_length: int
    tokens: int  # the most that a probe may read
    context_length: int
    furthest: int = 0  # the last position to read; by default half of `tokens`

    @property
    def reach(self) -> int:
        """The last position that is read."""
        furthest = self.furthest or max(_MIN_REACH, self.tokens // 2)
        return min(self.context_length, max(self.max_length, furthest))

    def extended(self, probe: Probe, steering: Probe | None = None) -> Probe:
        """Replace up to half of a keep probe's rows with its longest documents, each read in one piece.

        Text that is among the `steering` rows is read but not scored.
        """
        if probe.role != "keep" or self.context_length <= self.max_length:
            return probe
        steering_windows = (
            {tuple(part.ids) for item in steering.items for part in item.parts} if steering else set()
        )
        items, long_items, read_to = probe.items, list[Item](), None
        for line, text, sampled in self._long_documents(probe):
            start = text.text[: _CHARACTERS_PER_TOKEN * (self.reach + sampled)]
            whole = document(self.encoder.texts([start])[0])
            if self.reach < min(len(whole), self.context_length):
                read_to = self.reach
            if len(whole) <= self.max_length or not (parts := self._parts(whole, sampled, steering_windows)):
                continue
            more = [*long_items, Item(line, parts, content=text)]
            joined = self._joined(probe.items, more)
            if long_items and sum(item.cost for item in joined) > self.tokens:
                break
            items, long_items = joined, more
        return replace(probe, items=items, read_to=read_to)

    def _long_documents(self, probe: Probe) -> list[tuple[int, Text, int]]:
        """The longest first, each with its line and the tokens that the probe reads of it so far."""
        found: dict[Text, tuple[int, int]] = {}
        if probe.longest and isinstance(probe.longest.content, Text):
            found[probe.longest.content] = probe.longest.line, 0
        for item in probe.items:
            if isinstance(item.content, Text) and len(item.parts[0]) == self.max_length:
                later = sum(sum(part.trained) for part in item.parts[1:])
                found[item.content] = item.line, self.max_length + later
        longest = sorted(found, key=lambda text: -len(text.text))
        return [(found[text][0], text, found[text][1]) for text in longest]

    def _parts(self, whole: Tokens, sampled: int, steering_windows: set[tuple[int, ...]]) -> list[Tokens]:
        prefix, trained = self.encoder.prefix, list(whole.trained)
        for index, window in enumerate(windows(whole, self.max_length, prefix) if steering_windows else []):
            if tuple(window.ids) in steering_windows:
                start, end = window_bounds(index, self.max_length, prefix)
                trained[start + 1 : end] = [False] * len(trained[start + 1 : end])
        whole = Tokens(whole.ids, trained)
        parts = [_thinned(whole.cut(0, self.reach), self.max_length)]
        if sampled > self.reach:
            parts += windows(whole.cut(self.reach - 1, sampled, prefix), self.max_length, prefix)
        return [part for part in parts if any(part.trained)]

    def _joined(self, sample: list[Item], long_items: list[Item]) -> list[Item]:
        """The long items come last, since a run's curve scores the first items again and again."""
        replaced = {id(item.content) for item in long_items}
        rest = [item for item in sample if id(item.content) not in replaced]
        if len(rest) + len(long_items) < FEWEST_ITEMS <= len(sample):
            rest = list(sample)  # they are the windows of a few documents, and an interval needs them
        spent = sum(item.cost for item in (*rest, *long_items))
        while (
            spent > self.tokens and rest and len(rest) + len(long_items) > max(FEWEST_ITEMS, len(sample) // 2)
        ):
            spent -= rest.pop().cost
        return rest + long_items
