"""The words of a passage: which are names, which could be asked for, and what could stand in for them."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import regex
from torch import Tensor
from torch.nn import functional

from keeptune.inputs.encode import Encoder
from keeptune.inputs.statements import ADDRESS, Passage

# O'Brien, $1,250.50, 9:30 and --dry-run are one word each. In scripts without spaces, two characters are one.
WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,2}"
    r"|(?:\p{Sc}|--)?[\w--\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]+"
    r"(?:[-'’@]\w+|(?<=\d)[.,:/]\d\w*|[./][a-z]\w+)*%?",
    regex.V1,
)
FUNCTION_WORDS = frozenset(
    """a an the of in on at to for by with from as and or but if so is are was were be been being has have had
    do does did it its his her their our your my he she they we you i them us this that these those which who
    whom whose what when where why how not no also than then there such other can may must will would should
    could shall into up out about each every all any only both""".split()  # noqa: SIM905
)
NUMBER = regex.compile(
    r"\d|^(two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|half)$", regex.I
)
_IN_NAMES = frozenset({" ", " of ", " de ", " van ", " von ", " the ", " of the ", " & "})
_COMMON_TOKENS = 300
_NEIGHBOURS = 8
_SYLLABLES = [start + end for start in "b br d f g h k l m n p r s st t tr v z".split() for end in "aeiou"]  # noqa: SIM905
_ENDINGS = "n", "rk", "th", "x", "ld", "nt", "sk", "m"


@dataclass(frozen=True)
class Span:
    """A word or a name, and where it is in its text."""

    text: str
    start: int
    end: int
    is_name: bool = False


class Words:
    """Whether a capitalised word is a name depends on how the other documents write it."""

    def __init__(self, passages: Iterable[Passage], encoder: Encoder) -> None:
        self._written = {word for passage in passages for word in WORD.findall(passage.text)}
        self.tokens = cache(lambda word: encoder.bare(f"a {word}")[len(encoder.bare("a")) :])
        self.spans = cache(self._spans)
        self._encoder = encoder

    def is_written(self, name: str) -> bool:
        return all(word in self._written for word in WORD.findall(name))

    def rarity(self, word: str) -> float:
        """In nats, of its first token. Tokenizers number their tokens from the commonest, and a word's
        frequency falls as its rank rises."""
        return math.log1p(self.tokens(word)[0] / _COMMON_TOKENS) if self.tokens(word) else 0.0

    def _spans(self, text: str) -> list[Span]:
        """Its words, with each run of capitalised ones as one."""
        spans: list[Span] = []
        for found in WORD.finditer(text):
            word = regex.sub(r"['’]s$", "", found[0])
            start, end = found.start(), found.start() + len(word)
            opens = text[:start].rstrip(' "“(')[-1:] in ".!?:\n"
            common = word.lower() in self._written or len(self.tokens(word.lower())) == 1
            is_name = word[0].isupper() and word != "I" and not (opens and common and word[1:].islower())
            is_name &= not (opens and word.lower() in FUNCTION_WORDS)
            if is_name:
                for back in range(1, min(3, len(spans)) + 1):
                    last = spans[-back]
                    gap = text[last.end : start].replace("'s ", " ")
                    capital = last.text[0].isupper() and last.text.lower() not in FUNCTION_WORDS
                    if capital and gap in _IN_NAMES and (last.is_name or gap == " "):
                        start = last.start
                        del spans[-back:]
                        break
            spans.append(Span(text[start:end], start, end, is_name))
        return spans

    def names(self, text: str) -> list[str]:
        return list(dict.fromkeys(span.text for span in self.spans(text) if span.is_name))

    def subject(self, passage: Passage) -> str | None:
        """The name that a passage is about: one in its headings, or with no headings its first."""
        names = self.names(passage.body)
        return next((name for name in names if name in passage.topic or not passage.topic), None)

    def keys(self, text: str, topic: str) -> list[tuple[Span, float]]:
        """What a question could ask for, and how likely that is. Numbers and names are likeliest."""
        spans = [span for span in self.spans(text) if span.text.lower() not in FUNCTION_WORDS]
        words = ADDRESS.sub(lambda address: " " * len(address[0]), text)  # nobody asks for a part of one
        new = [one for one in spans if one.text.lower() not in topic.lower() and words[one.start] != " "]
        new = new or spans

        def odds(span: Span) -> float:
            late = (span.end / len(text)) ** 2  # what is new in a sentence mostly comes last
            special = span.is_name or NUMBER.search(span.text)
            return 4 + 4 * late if special else (0.1 + late) * (0.1 + self.rarity(span.text)) / 2

        return [(span, odds(span)) for span in new]

    def neighbours(self, words: Sequence[str], embeddings: Tensor) -> dict[str, list[str]]:
        """For each word of one token, those that the model reads most alike: other forms, and synonyms."""
        single = [word for word in words if len(self.tokens(word)) == 1]
        table = embeddings.detach().float()
        table = functional.normalize(table - table.mean(0), dim=1)
        found = {}
        for first in range(0, len(single), 256):
            part = single[first : first + 256]
            nearest = (table[[self.tokens(word)[0] for word in part]] @ table.T).topk(min(24, len(table)))
            for word, ids in zip(part, nearest.indices.tolist(), strict=True):
                alike = (self._encoder.decode([token]).strip() for token in ids)
                whole = (
                    one for one in alike if one.isalpha() and one.islower() and len(self.tokens(one)) == 1
                )
                found[word] = [one for one in dict.fromkeys(whole) if one != word][:_NEIGHBOURS]
        return found


def made_up(name: str, draws: random.Random) -> str:
    """A name of about as many words, that nothing has."""
    count = min(2, len(name.split()))
    return " ".join(
        "".join([*draws.choices(_SYLLABLES, k=2), draws.choice(_ENDINGS)]).title() for _ in range(count)
    )
