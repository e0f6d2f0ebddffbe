"""A document cut into pieces of one weight each. Tokens may overlap or leave gaps; the pieces never do."""

import math
from dataclasses import dataclass
from itertools import groupby

from keeptune.jobs.facts.records import Shading, TokenWeight


@dataclass(frozen=True)
class Piece:
    text: str
    weight: float | None  # None where no token lies
    share: float  # of the document's largest weight
    in_answer: bool


@dataclass(frozen=True)
class Document:
    line: int
    text: str
    tokens: list[TokenWeight]  # the heaviest first
    span: tuple[int, int] | None

    @property
    def answer(self) -> str:
        return self.text[slice(*self.span)] if self.span else ""

    @property
    def spread(self) -> str:
        """Shades are relative, so they cannot show this."""
        if not self.tokens:
            return "no weights"
        return f"weights from {self.tokens[-1].weight:.3g} to {self.tokens[0].weight:.3g}"

    def heaviest(self, most: int) -> list[tuple[str, float]]:
        weights: dict[tuple[int, int], float] = {}
        for token in self.tokens:
            weights.setdefault((token.start, token.end), token.weight)
        return [(self.text[start:end], weight) for (start, end), weight in weights.items()][:most]

    def pieces(self) -> list[Piece]:
        """A character that several tokens share goes to the heaviest of them."""
        owners: dict[int, TokenWeight] = {}
        for token in self.tokens:
            for place in range(token.start, min(token.end, len(self.text))):
                owners.setdefault(place, token)
        largest, answer = self.tokens[0].weight if self.tokens else 0.0, range(*self.span or (0, 0))
        # A tokenizer may split CR from LF, and a CR alone would be shown as a control code.
        places = (place for place in range(len(self.text)) if not self.text.startswith("\r\n", place))
        return [
            Piece(
                "".join(self.text[place] for place in run),
                owner.weight if owner else None,
                owner.weight / largest if owner and largest else 0.0,
                in_answer,
            )
            for (owner, in_answer), run in groupby(places, lambda place: (owners.get(place), place in answer))
        ]


def documents(shading: Shading) -> list[Document]:
    rows = zip(shading.lines, shading.texts, shading.documents, shading.answers, strict=True)
    return [Document(line, text, _by_weight(tokens), span) for line, text, tokens, span in rows]


def _by_weight(tokens: list[TokenWeight]) -> list[TokenWeight]:
    """Special tokens have no characters to shade, and must not set the scale."""
    shown = (token for token in tokens if token.end > token.start and math.isfinite(token.weight))
    return sorted(shown, key=lambda token: -token.weight)
