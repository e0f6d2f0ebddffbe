"""From a row's content to token ids, each marked as carrying loss or not, and windows of long rows."""

import copy
import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from keeptune.errors import InputError
from keeptune.inputs.chat import MARKER, Rendered, Span, Template, UnusableRow, control_tokens, render_plainly
from keeptune.inputs.rows import Choice, Cloze, Content, Conversation, Labelled, Preference, Text

_UNNAMED = re.compile(r"LABEL_(\d+)")  # what transformers calls labels that were given no names

LONG = 1 << 17  # characters; a tokenizer needs over 150 bytes for each, so longer texts go in parts
_OVERLAP = 1 << 11
_AGREEING_TOKENS = 8
_CONTEXT_TOKENS = 8  # enough to decode what follows them

Part = tuple[list[int], list[tuple[int, int]]]


@dataclass(frozen=True)
class Tokens:
    """`trained[i]` says that predicting `ids[i]` carries loss. Nothing predicts the first token."""

    ids: list[int]
    trained: list[bool]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def prompt(self) -> list[int]:
        """The ids before the first trained one."""
        return self.ids[: [*self.trained, True].index(True)]

    @property
    def last_target(self) -> int:
        return len(self) - 1 - self.trained[::-1].index(True)

    def cut(self, start: int, end: int, prefix: list[int] | None = None) -> "Tokens":
        """A slice that can be scored alone: it follows `prefix`, and its first token carries no loss."""
        ids = [*(prefix or []), *self.ids[start:end]]
        trained = self.trained[start + 1 : end]
        return Tokens(ids, [False] * (len(ids) - len(trained)) + trained)


class Encoder:
    """The one place where text becomes tokens, for training, replay and probes alike."""

    labels: list[str] | None = None  # only a classifier has these

    def __init__(self, tokenizer: Any, system: str | None = None, separator: str = "\n") -> None:
        self.tokenizer = tokenizer
        self.system = system
        self.separator = separator
        self.control = frozenset(control_tokens(tokenizer))
        self.end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # What the tokenizer itself puts before a text: a start token for some, nothing for others.
        first = tokenizer("a")["input_ids"][:1]
        self.prefix: list[int] = first if first != self.bare("a")[:1] else []
        try:
            self.template = Template(tokenizer) if tokenizer.chat_template else None
            sample = self.conversation(Conversation.of("?", "!"))
        except UnusableRow as error:
            with_system = " with --system" if system else ""
            raise InputError(f"No conversation can be rendered{with_system}: {error}.") from error
        # The token that closes an answer, which need not be the one that ends a text.
        answer = [token for token, trained in zip(sample.ids, sample.trained, strict=True) if trained]
        self.end_of_turn = [token for token in answer[-1:] if token in self.control]
        # What a model writes before the words of a plain answer, such as the name of a channel.
        self.lead_in: list[int] = []
        if self.template:
            rendered = self.template.render(Conversation.of("?", MARKER))
            lead_in = rendered.text[rendered.answers[0][0] :].partition(MARKER)[0]
            self.lead_in = self.bare(lead_in) if lead_in.strip() else []

    def fingerprint(self) -> str:
        """For cache keys: it changes with anything that could change a token."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
        parts = [rules, tokenizer.chat_template, self.prefix, self.end, self.system, self.separator]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def rendering(self, system: str | None, separator: str) -> Self:
        """A copy that renders rows with another system prompt and separator."""
        other = copy.copy(self)
        other.system, other.separator = system, separator
        return other

    def for_replay(self) -> Self:
        return self

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def decode_after(self, context: list[int], ids: list[int]) -> str:
        """The text of `ids`. Some tokenizers drop a leading space unless they see what it follows."""
        context = context[-_CONTEXT_TOKENS:]
        return self.decode(context + ids)[len(self.decode(context)) :]

    def decode_answer(self, context: list[int], ids: list[int]) -> str:
        """With any reasoning between think tags, whatever marks the model has for it."""
        text = self.decode_after(context, ids)
        return self.template.with_think_tags(text, self.decode(self.lead_in)) if self.template else text

    def texts(self, texts: list[str]) -> list[list[int]]:
        """Token ids as the tokenizer gives them, but no second start token for a text that has its own."""
        short = [text for text in texts if len(text) <= LONG]
        found = self.tokenizer(short, return_attention_mask=False, verbose=False) if short else None
        batch = iter(found["input_ids"] if found else ())
        encoded = (next(batch) if len(text) <= LONG else self._long_text(text) for text in texts)
        return [ids[1:] if self.prefix and ids[:2] == self.prefix * 2 else ids for ids in encoded]

    def _long_text(self, text: str) -> list[int]:
        framed, word = self.tokenizer("a")["input_ids"], self.bare("a")
        start = framed.index(word[0])
        ids = self.bare(text)
        ids[:0] = framed[:start]
        ids += framed[start + len(word) :]
        return ids

    def ended(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == self.end else ids + self.end

    def for_training(self, content: Content) -> Tokens:
        match content:
            case Text():
                return document(self.ended(self.texts([content.text])[0]))
            case Cloze():
                return self.continuation(content.context, content.continuation)
            case Choice():
                return self.continuation(content.query, content.choices[content.gold])
            case Labelled():
                return self.conversation(as_conversation(content))
            case Conversation():
                return self.conversation(content)

    def pair(self, pair: Preference) -> tuple[Tokens, Tokens]:
        """The prompt with the chosen answer, and with the rejected one."""
        chosen, rejected = self.for_training(pair), self.for_training(pair.rejection())
        if not (any(chosen.trained) and any(rejected.trained)):
            raise UnusableRow("one of its answers has no token that can carry loss; give it more text")
        if chosen.ids == rejected.ids:
            raise UnusableRow("its two answers are the same tokens to this model; correct or remove the row")
        return chosen, rejected

    def conversation(self, conversation: Conversation) -> Tokens:
        conversation = with_system(conversation, self.system)
        if self.template:
            # A template writes its own start token, so the tokenizer must not add another.
            return self._mark(self.template.render(conversation), prefix=[])
        rendered = render_plainly(conversation, self.separator, self.tokenizer.eos_token or "")
        # A user will encode the prompt alone, so no token may span it and the answer. Tokenizers
        # that put a space before every text cannot encode the two apart.
        apart = self._mark_separately(rendered, self.prefix)
        together = self._mark(rendered, self.prefix)
        same_text = apart.ids == together.ids or self.decode(apart.ids) == self.decode(together.ids)
        return apart if same_text else together

    def continuation(self, context: str, continuation: str) -> Tokens:
        """Running text. The space between the two belongs to the continuation's first token."""
        text = _joined(context, continuation)
        return self._mark(Rendered(text, [(len(context.rstrip(" ")), len(text))]), self.prefix)

    def question(self, prompt: str, reasoning: bool = False) -> str:
        """The rendered text from which a chat model answers `prompt`."""
        assert self.template
        asked = with_system(Conversation([{"role": "user", "content": prompt}]), self.system)
        options = self.template.reasoning_options if reasoning else None
        return self.template.apply(asked.messages, ask=True, options=options)

    def bare(self, text: str) -> list[int]:
        """Token ids with no special tokens added, which is how a template's output must be encoded."""
        if len(text) <= LONG or not self.tokenizer.is_fast:
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for ids, _ in tokens_in_parts(self.tokenizer, text) for token in ids]

    def _mark(self, rendered: Rendered, prefix: list[int]) -> Tokens:
        if not self.tokenizer.is_fast:
            return self._mark_separately(rendered, prefix)
        answered, masked = _overlaps(rendered.answers), _overlaps(rendered.masked)
        ids: list[int] = []
        trained: list[bool] = []
        for part, offsets in tokens_in_parts(self.tokenizer, rendered.text):
            ids += part
            trained += [answered(*span) and not (rendered.masked and masked(*span)) for span in offsets]
        return _with_prefix(prefix, ids, trained)

    def _mark_separately(self, rendered: Rendered, prefix: list[int]) -> Tokens:
        edges = [0, *(edge for span in rendered.answers for edge in span), len(rendered.text)]
        ids: list[int] = []
        trained: list[bool] = []
        for index in range(len(edges) - 1):
            part = self.bare(rendered.text[edges[index] : edges[index + 1]])
            ids += part
            trained += [index % 2 == 1] * len(part)
        return _with_prefix(prefix, ids, trained)


def _overlaps(spans: list[Span]) -> Callable[[int, int], bool]:
    """A test of whether a token's characters overlap any of these spans, which are in order."""
    ends = [end for _, end in spans]

    def overlaps(left: int, right: int) -> bool:
        index = bisect_right(ends, left)
        return index < len(spans) and spans[index][0] < right

    return overlaps


def tokenizer_digest(tokenizer: Any) -> str:
    """For run folders: unlike a fingerprint, it stays the same across versions of the libraries."""
    parts = [sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.eos_token]
    return hashlib.sha256(json.dumps([*parts, tokenizer("A test, 12.")["input_ids"]]).encode()).hexdigest()


def with_system(conversation: Conversation, system: str | None) -> Conversation:
    """Add the system prompt, unless the row has its own."""
    if system is None or conversation.messages[0]["role"] == "system":
        return conversation
    return replace(conversation, messages=[{"role": "system", "content": system}, *conversation.messages])


def plain_text(content: Content, system: str | None, separator: str) -> str:
    """The text that a model with no chat template would see, without end tokens."""
    match content:
        case Text():
            return content.text
        case Cloze():
            return _joined(content.context, content.continuation)
        case Choice():
            return _joined(content.query, content.choices[content.gold])
        case _:
            conversation = as_conversation(content) if isinstance(content, Labelled) else content
            return render_plainly(with_system(conversation, system), separator, end_token="").text


def as_conversation(row: Labelled) -> Conversation:
    """A language model learns a label as the answer to its text."""
    return Conversation.of("\n\n".join(filter(None, [row.text, row.pair])), row.label)


def _joined(context: str, continuation: str) -> str:
    return context + ("" if context[-1:].isspace() or continuation[:1].isspace() else " ") + continuation


def document(ids: list[int]) -> Tokens:
    return Tokens(ids, [index > 0 for index in range(len(ids))])


def _with_prefix(prefix: list[int], ids: list[int], trained: list[bool]) -> Tokens:
    if ids[:1] == prefix:
        prefix = []
    # In place, since a row may have millions of tokens.
    ids[:0], trained[:0] = prefix, [False] * len(prefix)
    if trained:
        trained[0] = False
    return Tokens(ids, trained)


def find_label(name: str, labels: Sequence[str]) -> int | None:
    """Match the exact name first; then ignore case, and take `3` for a label called LABEL_3."""
    if name in labels:
        return labels.index(name)
    alike = [index for index, label in enumerate(labels) if _plain_label(label) == _plain_label(name)]
    return alike[0] if len(alike) == 1 else None


def _plain_label(name: str) -> str:
    unnamed = _UNNAMED.fullmatch(name)
    return unnamed[1] if unnamed else name.strip().casefold()


def joined_labels(known: Sequence[str], met: Iterable[str]) -> list[str]:
    """Known labels keep their indices, and new ones are appended."""
    labels = list(known)
    for name in sorted(set(met)):
        if find_label(name, labels) is None:
            labels.append(name)
    return labels


class LabelEncoder(Encoder):
    """For a sequence classifier: the text, cut to `max_length`, then the label's index as the one target."""

    labels: list[str]

    def __init__(self, tokenizer: Any, labels: Sequence[str], max_length: int) -> None:
        self.tokenizer = tokenizer
        self.labels = list(labels)
        self.max_length = max_length
        self.system, self.separator, self.template = None, "", None
        self.control, self.prefix, self.end, self.end_of_turn = frozenset(), [], [], []
        self.unlabelled: int | None = None  # the index that stands for no label, where that is allowed

    def fingerprint(self) -> str:
        return repr([super().fingerprint(), self.labels, self.max_length, self.unlabelled])

    def rendering(self, system: str | None, separator: str) -> Self:
        return self

    def for_replay(self) -> Self:
        """Replayed text needs no labels, since the starting model can supply them."""
        lenient = copy.copy(self)
        lenient.unlabelled = len(self.labels)
        return lenient

    def for_training(self, content: Content) -> Tokens:
        if isinstance(content, Text) and self.unlabelled is not None:
            return self.labelled(self._ids(content.text, None), self.unlabelled)
        if not isinstance(content, Labelled):
            raise UnusableRow("a classifier needs a text and a label; map them with --column label=NAME")
        index = find_label(content.label, self.labels)
        if index is None:
            raise UnusableRow(
                "its label is neither the model's nor in the training data; spell it as they do"
            )
        return self.labelled(self._ids(content.text, content.pair), index)

    @staticmethod
    def labelled(ids: list[int], label: int) -> Tokens:
        return Tokens([*ids, label], [False] * len(ids) + [True])

    def _ids(self, text: str, pair: str | None) -> list[int]:
        ids = self.tokenizer(text, pair, truncation=True, max_length=self.max_length - 1)["input_ids"]
        if not ids:
            raise UnusableRow("its text has no tokens; give it some")
        return ids


def window_stride(max_length: int, prefix: list[int]) -> int:
    """Windows overlap by one token, so that each token of a document is a target exactly once."""
    return max_length - 1 - len(prefix)


def window_bounds(index: int, max_length: int, prefix: list[int]) -> tuple[int, int]:
    """The slice of a document's window. All but the first get the tokenizer's start token as a prefix."""
    stride = window_stride(max_length, prefix)
    start = len(prefix) + index * stride
    return (start if index else 0), start + stride + 1


def windows(tokens: Tokens, max_length: int, prefix: list[int]) -> list[Tokens]:
    count = max(1, -((len(prefix) + 1 - len(tokens)) // window_stride(max_length, prefix)))
    return [
        tokens.cut(*window_bounds(index, max_length, prefix), prefix if index else None)
        for index in range(count)
    ]


def tokens_in_parts(tokenizer: Any, text: str) -> Iterator[Part]:
    """Yield token ids and their character spans in `text`, a part at a time, with no special tokens.

    A cut can change the tokens near it. So parts overlap, and are joined far from both cuts, where they
    agree. Where they do not, the earlier part is made longer.
    """

    def encode(start: int, end: int) -> Part:
        part = text[start:end]
        found = tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, spans = found["input_ids"], found["offset_mapping"]
        return ids, [(start + left, start + right) for left, right in spans] if start else spans

    numbers: dict[int, int] = {}  # interns the ids, which saves an object for each token
    start, end, first = 0, LONG, 0
    ids, spans = encode(start, end)
    while end < len(text):
        # From the start of a token, so that a run of one character is divided as before.
        at = bisect_left(spans, (end - _OVERLAP, 0))
        restart, seam = spans[at][0] if at < len(spans) else end, (end - _OVERLAP // 2, 0)
        next_ids, next_spans = encode(restart, restart + LONG)
        here, there = bisect_left(spans, seam), bisect_left(next_spans, seam)
        ours, theirs = (slice(index, index + _AGREEING_TOKENS) for index in (here, there))
        if ids[ours] and (ids[ours], spans[ours]) == (next_ids[theirs], next_spans[theirs]):
            yield [numbers.setdefault(token, token) for token in ids[first:here]], spans[first:here]
            start, end, first, ids, spans = restart, restart + LONG, there, next_ids, next_spans
        else:
            end += end - start
            ids, spans = encode(start, end)
    yield ids[first:], spans[first:]
