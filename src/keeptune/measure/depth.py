"""Scoring long documents at their real positions, since a model can be broken only far into its context."""

from dataclasses import dataclass, replace

from keeptune.inputs.encode import Encoder, Tokens, document
from keeptune.inputs.rows import Text
from keeptune.inputs.windows import window_bounds, windows
from keeptune.measure.probes import FEWEST_ITEMS, Item, Probe, thinned

_LEAST_REACH = 2048
_CHARACTERS_PER_TOKEN = 16  # far more than any text has, so that a book need not be tokenised whole


@dataclass(frozen=True)
class Depth:
    encoder: Encoder
    max_length: int
    tokens: int  # that a probe may read
    context_length: int
    furthest: int = 0  # by default what half of the tokens pay for

    @property
    def reach(self) -> int:
        """The last position that is read."""
        furthest = self.furthest or max(_LEAST_REACH, self.tokens // 2)
        return min(self.context_length, max(self.max_length, furthest))

    def deepened(self, probe: Probe, steering: Probe | None = None) -> Probe:
        """Up to half of a keep probe's rows give way to its longest documents, read in one piece.

        Text that is among the `steering` rows is read and not scored.
        """
        if probe.role != "keep" or self.context_length <= self.max_length:
            return probe
        steers = {tuple(part.ids) for item in steering.items for part in item.parts} if steering else set()
        items, deep, read_to = probe.items, list[Item](), None
        for line, text, sampled in self._long_documents(probe):
            start = text.text[: _CHARACTERS_PER_TOKEN * (self.reach + sampled)]
            whole = document(self.encoder.texts([start])[0])
            if self.reach < min(len(whole), self.context_length):
                read_to = self.reach
            if len(whole) <= self.max_length or not (parts := self._parts(whole, sampled, steers)):
                continue
            more = [*deep, Item(line, parts, content=text)]
            joined = self._joined(probe.items, more)
            if deep and sum(item.cost for item in joined) > self.tokens:
                break
            items, deep = joined, more
        return replace(probe, items=items, read_to=read_to)

    def _long_documents(self, probe: Probe) -> list[tuple[int, Text, int]]:
        """The longest first, each with its line and the tokens that the probe reads of it so far."""
        found: dict[Text, tuple[int, int]] = {}
        if probe.longest and isinstance(probe.longest.content, Text):
            found[probe.longest.content] = probe.longest.line, 0
        for item in probe.items:
            if isinstance(item.content, Text) and len(item.parts[0]) == self.max_length:
                found[item.content] = item.line, len(item.parts[0]) + _targets(item.parts[1:])
        longest = sorted(found, key=lambda text: -len(text.text))
        return [(found[text][0], text, found[text][1]) for text in longest]

    def _parts(self, whole: Tokens, sampled: int, steers: set[tuple[int, ...]]) -> list[Tokens]:
        prefix, trained = self.encoder.prefix, list(whole.trained)
        for index, window in enumerate(windows(whole, self.max_length, prefix) if steers else []):
            if tuple(window.ids) in steers:
                start, end = window_bounds(index, self.max_length, prefix)
                trained[start + 1 : end] = [False] * len(trained[start + 1 : end])
        whole = Tokens(whole.ids, trained)
        parts = [thinned(whole.cut(0, self.reach), self.max_length)]
        if sampled > self.reach:
            parts += windows(whole.cut(self.reach - 1, sampled, prefix), self.max_length, prefix)
        return [part for part in parts if any(part.trained)]

    def _joined(self, sample: list[Item], deep: list[Item]) -> list[Item]:
        """The deep ones come last, since the curve of a run reads the first items again and again."""
        replaced = {id(item.content) for item in deep}
        rest = [item for item in sample if id(item.content) not in replaced]
        if len(rest) + len(deep) < FEWEST_ITEMS <= len(sample):
            rest = list(sample)  # they are the windows of a few documents, and an interval needs them
        spent = sum(item.cost for item in (*rest, *deep))
        while spent > self.tokens and rest and len(rest) + len(deep) > max(FEWEST_ITEMS, len(sample) // 2):
            spent -= rest.pop().cost
        return rest + deep


def _targets(parts: list[Tokens]) -> int:
    return sum(sum(part.trained) for part in parts)
