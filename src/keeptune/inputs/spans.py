"""Where tokens lie in their text, and carrying a value per token from one tokenizer to another."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from keeptune.inputs.encode import Encoder

Spans = Sequence[tuple[int, int]]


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
    """The text without control tokens, and each token's characters in it. A control token has none."""
    words = iter(pieces([token for token in ids if token not in encoder.control], encoder))
    texts = [None if token in encoder.control else next(words) for token in ids]
    ends = list(accumulate(len(text or "") for text in texts))
    whole = "".join(filter(None, texts))
    # The first bytes of a character have no text yet, and share the character.
    return whole, [
        (end, end) if text is None else (end - len(text), end) if text else (end, min(end + 1, len(whole)))
        for text, end in zip(texts, ends, strict=True)
    ]


def carried(values: Tensor, source: Spans, target: Spans) -> Tensor:
    """[target tokens]: the mean over each one's characters of their source tokens' values, or else NaN."""
    length = max((end for _, end in (*source, *target)), default=0)
    totals, counts = torch.zeros(length), torch.zeros(length)
    for value, (start, end) in zip(values.tolist(), source, strict=True):
        totals[start:end] += value
        counts[start:end] += 1
    by_character = totals / counts
    return torch.tensor([by_character[start:end].nanmean() for start, end in target])
