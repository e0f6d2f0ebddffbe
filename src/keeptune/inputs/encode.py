"""From a row's content to tokens, each marked as carrying loss or not."""

import copy
import hashlib
import json
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from keeptune.errors import InputError
from keeptune.inputs.chat import MARKER, Rendered, Template, UnusableRow, control_tokens, render_plainly
from keeptune.inputs.landmarks import Span
from keeptune.inputs.long_texts import LONG, tokens_in_parts
from keeptune.inputs.rows import Choice, Cloze, Content, Conversation, Labelled, Text


@dataclass(frozen=True)
class Tokens:
    """`trained[i]` says that predicting `ids[i]` carries loss. Nothing predicts the first token."""

    ids: list[int]
    trained: list[bool]

    def __len__(self) -> int:
        return len(self.ids)

    def cut(self, start: int, end: int, prefix: list[int] | None = None) -> "Tokens":
        """A part that stands alone: its first token is context, behind `prefix`."""
        ids = [*(prefix or []), *self.ids[start:end]]
        trained = self.trained[start + 1 : end]
        return Tokens(ids, [False] * (len(ids) - len(trained)) + trained)


class Encoder:
    """The one place where text becomes tokens, for training, replay and probes alike."""

    labels: list[str] | None = None  # a classifier's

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
        """The same tokens, for rows that were rendered with other settings."""
        other = copy.copy(self)
        other.system, other.separator = system, separator
        return other

    def for_replay(self) -> Self:
        return self

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def texts(self, texts: list[str]) -> list[list[int]]:
        """As the tokenizer encodes them, but with no second start token for a text that has its own."""
        short = [text for text in texts if len(text) <= LONG]
        batch = iter(
            self.tokenizer(short, return_attention_mask=False, verbose=False)["input_ids"] if short else ()
        )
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
                return self.conversation(_asked(content))
            case Conversation():
                return self.conversation(content)

    def conversation(self, conversation: Conversation) -> Tokens:
        conversation = with_system(conversation, self.system)
        if self.template:
            # A template writes its own start token, so the tokenizer must not add another.
            return self._mark(self.template.render(conversation), prefix=[])
        rendered = render_plainly(conversation, self.separator, self.tokenizer.eos_token or "")
        # A user will encode the prompt alone, so no token may span it and the answer. Tokenizers
        # that put a space before every text cannot encode the two apart.
        apart = self._mark_apart(rendered, self.prefix)
        together = self._mark(rendered, self.prefix)
        return (
            apart
            if apart.ids == together.ids or self.decode(apart.ids) == self.decode(together.ids)
            else together
        )

    def continuation(self, context: str, continuation: str) -> Tokens:
        """Running text. The space between the two belongs to the continuation's first token."""
        text = _joined(context, continuation)
        return self._mark(Rendered(text, [(len(context.rstrip(" ")), len(text))]), self.prefix)

    def question(self, prompt: str) -> str:
        """The text from which a chat model answers `prompt`."""
        assert self.template
        asked = with_system(Conversation([{"role": "user", "content": prompt}]), self.system)
        return self.template.apply(asked.messages, ask=True)

    def bare(self, text: str) -> list[int]:
        """With nothing added by the tokenizer, as what a template wrote must be encoded."""
        if len(text) <= LONG or not self.tokenizer.is_fast:
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for ids, _ in tokens_in_parts(self.tokenizer, text) for token in ids]

    def _mark(self, rendered: Rendered, prefix: list[int]) -> Tokens:
        if not self.tokenizer.is_fast:
            return self._mark_apart(rendered, prefix)
        answered, masked = _overlaps(rendered.answers), _overlaps(rendered.masked)
        ids: list[int] = []
        trained: list[bool] = []
        for part, offsets in tokens_in_parts(self.tokenizer, rendered.text):
            ids += part
            trained += [answered(*span) and not (rendered.masked and masked(*span)) for span in offsets]
        return _behind(prefix, ids, trained)

    def _mark_apart(self, rendered: Rendered, prefix: list[int]) -> Tokens:
        edges = [0, *(edge for span in rendered.answers for edge in span), len(rendered.text)]
        ids: list[int] = []
        trained: list[bool] = []
        for index in range(len(edges) - 1):
            part = self.bare(rendered.text[edges[index] : edges[index + 1]])
            ids += part
            trained += [index % 2 == 1] * len(part)
        return _behind(prefix, ids, trained)


def _overlaps(spans: list[Span]) -> Callable[[int, int], bool]:
    """Whether a token's characters meet any of these spans, which are in order."""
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
    """A row's own system turn wins."""
    if system is None or conversation.messages[0]["role"] == "system":
        return conversation
    return replace(conversation, messages=[{"role": "system", "content": system}, *conversation.messages])


def plain_text(content: Content, system: str | None, separator: str) -> str:
    """What a model with no chat template would see, less its end tokens."""
    match content:
        case Text():
            return content.text
        case Cloze():
            return _joined(content.context, content.continuation)
        case Choice():
            return _joined(content.query, content.choices[content.gold])
        case _:
            conversation = _asked(content) if isinstance(content, Labelled) else content
            return render_plainly(with_system(conversation, system), separator, end_token="").text


def _asked(row: Labelled) -> Conversation:
    """A language model learns a label as the answer to its text."""
    return Conversation.of("\n\n".join(filter(None, [row.text, row.pair])), row.label)


def _joined(context: str, continuation: str) -> str:
    return context + ("" if context[-1:].isspace() or continuation[:1].isspace() else " ") + continuation


def document(ids: list[int]) -> Tokens:
    return Tokens(ids, [index > 0 for index in range(len(ids))])


def _behind(prefix: list[int], ids: list[int], trained: list[bool]) -> Tokens:
    if ids[:1] == prefix:
        prefix = []
    # In place, since a row may have millions of tokens.
    ids[:0], trained[:0] = prefix, [False] * len(prefix)
    if trained:
        trained[0] = False
    return Tokens(ids, trained)
