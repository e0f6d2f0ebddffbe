"""The words and names in a row of a batch, each with the weight that the batch gives it."""

from dataclasses import dataclass
from string import ascii_uppercase

import regex

from keeptune.inputs.batch import Batch
from keeptune.inputs.chat import MARKER
from keeptune.inputs.encode import Encoder
from keeptune.inputs.spans import located

# O'Brien, $1,250.50 and 9:30 are one word each. Unlike `re`, `regex` takes a combining mark for a letter.
_WORD = regex.compile(r"\p{Sc}?\w+(?:[-'’]\w\w+|(?<=\d)[-.,:/]\d\w*)*%?")


@dataclass(frozen=True)
class Phrase:
    """A word, or a run of capitalised words."""

    text: str
    weight: float  # the highest of its tokens'
    is_name: bool
    tokens: int


def phrases_of(batch: Batch, row: int, encoder: Encoder) -> list[Phrase]:
    text, spans = located(batch.tokens_of(row), encoder)
    for frame in encoder.question(MARKER).split(MARKER) if encoder.template else ():
        words, _ = located(encoder.bare(frame), encoder)  # the template's own, such as the roles
        text = text.replace(words, "\n" * len(words)) if words.strip() else text
    own = batch.weights[row, : len(spans) - 1]
    # Nothing predicts a row's first token, but a link can. In a prompt it stays unweighted, like the next.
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
    """Those that are one token, or else the capital letters."""
    tokens = encoder.tokenizer.convert_ids_to_tokens(range(encoder.tokenizer.vocab_size))
    # The first character of a word's token is the tokenizer's sign for a space.
    words = (regex.fullmatch(r"[^A-Za-z]([A-Z][a-z]{2,})", token or "") for token in tokens)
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
    """A sentence's first word has a capital anyway, and counts only if it is rare in lower case."""
    opens = text[:start].rstrip(" ")[-1:] in ".!?\n"
    return text[start].isupper() and not (opens and len(encoder.bare(f" {text[start:end].lower()}")) == 1)
