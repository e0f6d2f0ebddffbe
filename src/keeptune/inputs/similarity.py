"""Finding the prompts that resemble the user's own. A change in the answers to those is intended."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from keeptune.inputs.chat import MARKER
from keeptune.inputs.encode import Encoder, Tokens

_SIMILAR = 0.4  # TF-IDF cosine of two prompts' words and word pairs
_STEM = 5  # letters


@dataclass(frozen=True)
class Exchange:
    """A row, split where its last answer begins."""

    prompt_ids: list[int]
    prompt: str  # the user's last turn, or with no template all that comes before the answer
    answer: str  # without its end token


def mostly_answers(exchanges: Sequence[Exchange | None]) -> bool:
    """Whether over half of the rows have an answer, given each one's `exchange`."""
    return 2 * sum(map(bool, exchanges)) > len(exchanges)


def exchange(tokens: Tokens, encoder: Encoder) -> Exchange | None:
    """None for a document, and for a classifier's row."""
    if encoder.labels or not any(tokens.trained):
        return None
    end = len(tokens) - tokens.trained[::-1].index(True)
    start = end - tokens.trained[:end][::-1].index(False)
    if start <= 1 + len(encoder.prefix):  # the loss is on all of it
        start, end = _last_turn(tokens.ids, encoder)
    if tokens.ids[start : start + len(encoder.lead_in)] == encoder.lead_in:
        start += len(encoder.lead_in)
    if start == end:
        return None
    answer = tokens.ids[start : end - (tokens.ids[end - 1] in encoder.control)]
    asked = encoder.decode(tokens.ids[:start])
    said = encoder.decode_answer(tokens.ids[:start], answer)
    if encoder.template:
        before, _, after = encoder.question(MARKER).partition(MARKER)
        # An empty think block may follow the cue for the answer, or be missing from it.
        cue = after.partition("<think>")[0].strip()
        asked = asked.rpartition(cue)[0] if cue and cue in asked else asked
        # A user's turn opens with the frame's last control token, whatever turns come before it.
        frame = encoder.bare(before)
        last = max((index for index, token in enumerate(frame) if token in encoder.control), default=0)
        opener = encoder.decode(frame[last:]).strip()
        asked = asked.rpartition(opener)[2] if opener else asked
    return Exchange(tokens.ids[:start], asked.strip(), said)


def _last_turn(ids: list[int], encoder: Encoder) -> tuple[int, int]:
    """Other trainers put loss on the whole of a conversation, so only the template shows its answer."""
    cue = encoder.bare(encoder.question(MARKER).partition(MARKER)[2]) if encoder.template else []
    starts = [at for at in range(len(cue), len(ids)) if cue and ids[at - len(cue) : at] == cue]
    if not starts or encoder.control.isdisjoint(cue):
        return 0, 0
    ends = (at + 1 for at in range(starts[-1], len(ids)) if ids[at] in encoder.control)
    return starts[-1], next(ends, len(ids))


def alike(candidates: Sequence[str], own: Sequence[str]) -> list[bool]:
    return [similarity >= _SIMILAR for similarity in similarities(candidates, own)]


def similarities(candidates: Sequence[str], own: Sequence[str]) -> list[float]:
    """For each candidate, its similarity to the nearest of `own`, from 0 to 1."""
    terms = [_terms(text) for text in candidates]
    # Frequencies are counted among the candidates: words common in `own` are what characterises it.
    counts = Counter(term for found in terms for term in found)

    def vector(found: set[str]) -> dict[str, float]:
        weights = {term: math.log((len(terms) + 2) / (counts[term] + 1)) for term in sorted(found)}
        length = math.hypot(*weights.values())
        return {term: weight / length for term, weight in weights.items()}

    having = defaultdict(list)
    for index, text in enumerate(dict.fromkeys(own)):
        for term, weight in vector(_terms(text)).items():
            having[term].append((index, weight))
    nearest = []
    for found in terms:
        cosines: dict[int, float] = defaultdict(float)
        for term, weight in vector(found).items():
            for index, other in having[term]:
                cosines[index] += weight * other
        nearest.append(max(cosines.values(), default=0.0))
    return nearest


def _terms(text: str) -> set[str]:
    words = [word[:_STEM] for word in re.findall(r"\w+", text.lower())]
    return {*words, *map(" ".join, pairwise(words))}
