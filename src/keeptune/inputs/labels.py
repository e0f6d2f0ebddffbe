"""Rows for a sequence classifier, in the one form of tokens: the text, then its label as the only target."""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

from keeptune.inputs.chat import UnusableRow
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Content, Labelled, Text

_UNNAMED = re.compile(r"LABEL_(\d+)")  # what transformers calls labels that were given no names


def find_label(name: str, labels: Sequence[str]) -> int | None:
    """By its very name; failing that, whatever the case, or `3` for a label that is called LABEL_3."""
    if name in labels:
        return labels.index(name)
    alike = [index for index, label in enumerate(labels) if _plain(label) == _plain(name)]
    return alike[0] if len(alike) == 1 else None


def _plain(name: str) -> str:
    unnamed = _UNNAMED.fullmatch(name)
    return unnamed[1] if unnamed else name.strip().casefold()


def joined_labels(known: Sequence[str], met: Iterable[str]) -> list[str]:
    """Known labels keep their places, and new ones follow."""
    labels = list(known)
    for name in sorted(set(met)):
        if find_label(name, labels) is None:
            labels.append(name)
    return labels


class LabelEncoder(Encoder):
    """The last id of a row is the index of its label, and no token. Longer texts are cut to `max_length`."""

    labels: list[str]

    def __init__(self, tokenizer: Any, labels: Sequence[str], max_length: int) -> None:
        self.tokenizer = tokenizer
        self.labels = list(labels)
        self.max_length = max_length
        self.system, self.separator, self.template = None, "", None
        self.control, self.prefix, self.end, self.end_of_turn = frozenset(), [], [], []
        self.unlabelled: int | None = None  # the index that stands for no label, where that is allowed

    def fingerprint(self) -> str:
        return repr([super().fingerprint(), self.labels, self.max_length, self.unlabelled])

    def rendering(self, system: str | None, separator: str) -> Self:
        return self

    def for_replay(self) -> Self:
        """Old text needs no labels: the starting model can supply them."""
        lenient = copy.copy(self)
        lenient.unlabelled = len(self.labels)
        return lenient

    def for_training(self, content: Content) -> Tokens:
        if isinstance(content, Text) and self.unlabelled is not None:
            return self.labelled(self._ids(content.text, None), self.unlabelled)
        if not isinstance(content, Labelled):
            raise UnusableRow("a classifier needs a text and a label; map them with --column label=NAME")
        index = find_label(content.label, self.labels)
        if index is None:
            raise UnusableRow(
                "its label is neither the model's nor in the training data; spell it as they do"
            )
        return self.labelled(self._ids(content.text, content.pair), index)

    @staticmethod
    def labelled(ids: list[int], label: int) -> Tokens:
        return Tokens([*ids, label], [False] * len(ids) + [True])

    def _ids(self, text: str, pair: str | None) -> list[int]:
        ids = self.tokenizer(text, pair, truncation=True, max_length=self.max_length - 1)["input_ids"]
        if not ids:
            raise UnusableRow("its text has no tokens; give it some")
        return ids
