"""Tokenising a long text in parts. Given it whole, a tokenizer needs over 150 bytes for each character."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

LONG = 1 << 17  # characters
_OVERLAP = 1 << 11
_AGREEING_TOKENS = 8

Part = tuple[list[int], list[tuple[int, int]]]


def tokens_in_parts(tokenizer: Any, text: str) -> Iterator[Part]:
    """Token ids, and their characters in `text`. Nothing is added to them.

    A cut can change the tokens near it. So parts overlap, and are joined far from both cuts, where
    they agree. Where they do not, the earlier part is made longer.
    """

    def encode(start: int, end: int) -> Part:
        found = tokenizer(
            text[start:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        spans = found["offset_mapping"]
        return found["input_ids"], [
            (start + left, start + right) for left, right in spans
        ] if start else spans

    numbers: dict[int, int] = {}  # one object for each id, and not for each token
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
