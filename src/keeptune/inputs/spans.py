"""Where tokens lie in their text: moving values between tokenizers, and finding a row's words and names."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from string import ascii_uppercase

import regex
import torch
from torch import Tensor

from keeptune.inputs.batch import Batch
from keeptune.inputs.chat import MARKER
from keeptune.inputs.encode import Encoder

Spans = Sequence[tuple[int, int]]

# O'Brien, $1,250.50 and 9:30 are one word each. Unlike `re`, `regex` takes a combining mark for a letter.
_WORD = regex.compile(r"\p{Sc}?\w+(?:[-'’]\w\w+|(?<=\d)[-.,:/]\d\w*)*%?")
# In these scripts, a run of letters is a whole clause.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


def pieces(ids: list[int], encoder: Encoder) -> list[str]:
    """The text of each token. A character that spans several tokens goes to the last of them."""
    texts = []
    start = shown = 0  # ids[start:shown] is context: some tokenizers drop the space that starts a text
    for end in range(1, len(ids) + 1):
        text = encoder.decode(ids[start:end])
        if text.endswith("\ufffd") and end - shown < 4 and end < len(ids):
            texts.append("")
            continue
        texts.append(text[len(encoder.decode(ids[start:shown])) :])
        start, shown = shown, end
    return texts


def located(ids: list[int], encoder: Encoder) -> tuple[str, Spans]:
    """The text without control tokens, and each token's character span. A control token's is empty."""
    words = iter(pieces([token for token in ids if token not in encoder.control], encoder))
    texts = [None if token in encoder.control else next(words) for token in ids]
    ends = list(accumulate(len(text or "") for text in texts))
    whole = "".join(filter(None, texts))
    # A token with only the first bytes of a character has no text, and gets that character's span.
    return whole, [
        (end, end) if text is None else (end - len(text), end) if text else (end, min(end + 1, len(whole)))
        for text, end in zip(texts, ends, strict=True)
    ]


def carried(values: Tensor, source: Spans, target: Spans) -> Tensor:
    """[target tokens]: the source tokens' values, averaged over each target's characters; NaN if none."""
    length = max((end for _, end in (*source, *target)), default=0)
    totals, counts = torch.zeros(length), torch.zeros(length)
    for value, (start, end) in zip(values.tolist(), source, strict=True):
        totals[start:end] += value
        counts[start:end] += 1
    by_character = totals / counts
    return torch.tensor([by_character[start:end].nanmean() for start, end in target])


def highest_in_phrase(values: Tensor, spans: Spans, text: str) -> Tensor:
    """[tokens]: each token of a word, or of a run of capitalised words, gets the highest of their values."""
    starts, ends, raised = [start for start, _ in spans], [end for _, end in spans], values.clone()
    for start, end in _runs(text):
        first, last = bisect_right(ends, start), bisect_left(starts, end)
        if first < last and not _UNSPACED.search(text, start, end):
            raised[first:last].clamp_(min=values[first:last].max())
    return raised


@dataclass(frozen=True)
class Phrase:
    """A word, or a run of capitalised words."""

    text: str
    weight: float  # the highest weight among its tokens
    is_name: bool
    tokens: int


def phrases_of(batch: Batch, row: int, encoder: Encoder) -> list[Phrase]:
    text, spans = located(batch.tokens_of(row), encoder)
    for frame in encoder.question(MARKER).split(MARKER) if encoder.template else ():
        words, _ = located(encoder.bare(frame), encoder)  # the template's own, such as the roles
        text = text.replace(words, "\n" * len(words)) if words.strip() else text
    own = batch.weights[row, : len(spans) - 1]
    # The first token has no weight of its own, so it gets the row's mean, unless it starts a prompt.
    first = float(own.mean()) if own[:1].any() else 0.0
    weights = [0.0] * len(text)  # by character
    for (start, end), weight in zip(spans, [first, *own.tolist()], strict=True):
        weights[start:end] = [weight] * (end - start)
    return [
        Phrase(
            text[start:end],
            max(weights[start:end]),
            _is_name(text, start, end, encoder),
            len(encoder.bare(f" {text[start:end]}")),
        )
        for start, end in _runs(text)
    ]


def capitalised_words(encoder: Encoder) -> list[str]:
    """The capitalised words that are one token. If there are none, the capital letters."""
    tokens = encoder.tokenizer.convert_ids_to_tokens(range(encoder.tokenizer.vocab_size))
    # The first character of a word's token is the tokenizer's sign for a space.
    words = (regex.fullmatch(r"[^A-Za-z]([A-Z][a-z]{2,})", token or "") for token in tokens)
    return [word[1] for word in words if word] or list(ascii_uppercase)


def _runs(text: str) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for word in _WORD.finditer(text):
        start, end = word.span()
        follows_a_name = runs and text[runs[-1][0]].isupper() and text[runs[-1][1] : start] == " "
        if follows_a_name and text[start].isupper():
            start = runs.pop()[0]
        runs.append((start, end))
    return runs


def _is_name(text: str, start: int, end: int, encoder: Encoder) -> bool:
    """A sentence's first word has a capital anyway, and counts only if it is rare in lower case."""
    opens = text[:start].rstrip(" ")[-1:] in ".!?\n"
    return text[start].isupper() and not (opens and len(encoder.bare(f" {text[start:end].lower()}")) == 1)
