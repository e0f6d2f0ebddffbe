"""The words and names in a row of a batch, each with the weight that the batch gives it."""

import re
from dataclasses import dataclass
from string import ascii_uppercase

from keeptune.inputs.batch import Batch
from keeptune.inputs.encode import Encoder
from keeptune.inputs.spans import located

_WORD = re.compile(r"\w+(?:[-’]\w\w+)*")


@dataclass(frozen=True)
class Phrase:
    """A word, or a run of capitalised words."""

    text: str
    weight: float  # the highest of its tokens'
    is_name: bool


def phrases_of(batch: Batch, row: int, encoder: Encoder) -> list[Phrase]:
    text, spans = located(batch.tokens_of(row), encoder)
    weights = [0.0] * len(text)  # by character
    for (start, end), weight in zip(spans[1:], batch.weights[row].tolist(), strict=False):
        weights[start:end] = [weight] * (end - start)
    return [
        Phrase(text[start:end], max(weights[start:end]), _is_name(text, start, end, encoder))
        for start, end in _runs(text)
    ]


def capitalised_words(encoder: Encoder) -> list[str]:
    """Those that are one token, or else the capital letters."""
    tokens = encoder.tokenizer.convert_ids_to_tokens(range(encoder.tokenizer.vocab_size))
    # The first character of a word's token is the tokenizer's sign for a space.
    words = (re.fullmatch(r"[^A-Za-z]([A-Z][a-z]{2,})", token or "") for token in tokens)
    return [word[1] for word in words if word] or list(ascii_uppercase)


def _runs(text: str) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for word in _WORD.finditer(text):
        start, end = word.span()
        if (
            runs
            and text[start].isupper()
            and text[runs[-1][0]].isupper()
            and text[runs[-1][1] : start] == " "
        ):
            start = runs.pop()[0]
        runs.append((start, end))
    return runs


def _is_name(text: str, start: int, end: int, encoder: Encoder) -> bool:
    """A sentence's first word has a capital anyway, and counts only if it is rare enough to be split."""
    opens = text[:start].rstrip()[-1:] in ".!?"
    return text[start].isupper() and not (opens and len(encoder.bare(text[start:end])) == 1)
