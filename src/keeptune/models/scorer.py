"""Train-Attention's scorer: a transformer whose head gives each token one number.

    weight of token i = sigmoid(u·hᵢ + b)

hᵢ is the last hidden state at the token itself. The scorer has only its backbone's first layers: the later
ones describe the next token, and tell answers from other words less well. It is stored as transformers' model
for token classification with one label, whole, so it needs neither its backbone nor keeptune to load.

A scorer learns the kinds of answer that its questions had, and sees no token ahead. So it often marks only
one token of a longer answer, which is of use only whole. With `whole_words`, a word or a name then has its
highest weight throughout.
"""

import hashlib
import os
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from keeptune.errors import InputError, first_line
from keeptune.models import files
from keeptune.runs.checksums import require_intact
from keeptune.runs.folder import ResultFolder, damaged
from keeptune.runs.records import FORMAT, Record

# Reports import the record, and must start without torch.
if TYPE_CHECKING:
    from torch import Tensor, nn

    from keeptune.inputs.spans import Spans
    from keeptune.models.placement import Placement


class ScorerResult(Record):
    format: int = FORMAT
    command: Literal["facts meta-train"] = "facts meta-train"
    learner: str
    max_length: int
    facts: int
    validation_facts: int
    steps: int
    best_step: int  # the weights that were kept
    seconds: float
    # The validation facts' answer loss: untouched, after a step with even weights, and with the scorer's.
    untouched: float
    even: float
    weighted: float
    whole_words: bool = False
    warnings: list[str] = []


def token_weights(scorer: "nn.Module", inputs: dict[str, "Tensor"], placement: "Placement") -> "Tensor":
    """[rows, positions], each between 0 and 1."""
    with placement.autocast():
        return scorer(**inputs).logits[..., 0].float().sigmoid()


class Scorer:
    """A stored scorer. Its weights are loaded when they are first needed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = ResultFolder(path)
        self.name = os.fspath(path)
        if not self._folder.started:
            raise InputError(
                f"{self.name} is not a scorer. Give the --out folder of `keeptune facts meta-train`."
            )
        result = self._folder.read(ScorerResult)
        self._length, self.whole_words = result.max_length, result.whole_words
        self._location = str(self._folder.model)
        require_intact(self._folder.model)
        self._model: Any = None

    @cached_property
    def digest(self) -> str:
        content = hashlib.sha256(f"{self._length}{' whole words' * self.whole_words}".encode())
        for path in files.weight_files(self._location, "model"):
            with path.open("rb") as file:
                content.update(hashlib.file_digest(file, "sha256").digest())
        return content.hexdigest()

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    def _load(self, auto_class: str, **options: object) -> Any:
        import transformers

        load = getattr(transformers, auto_class).from_pretrained
        try:
            return load(self._location, trust_remote_code=False, **options)
        except Exception as error:  # a bad file surfaces as almost any type
            raise damaged(self._folder.model, first_line(error)) from error

    def weigh(self, text: str, placement: "Placement") -> tuple["Tensor", "Spans"]:
        """A weight for each of the scorer's own tokens, and their characters."""
        import torch

        from keeptune.inputs.spans import highest_in_phrase
        from keeptune.models.modes import evaluating

        if self._model is None:
            model = self._load(
                "AutoModelForTokenClassification", dtype=placement.frozen_dtype, use_safetensors=True
            )
            self._model = model.to(placement.device)
        encoded = self._tokenizer(text, return_offsets_mapping=True, verbose=False)
        ids, weights = encoded["input_ids"], list[float]()
        with evaluating(self._model):
            while len(weights) < len(ids):
                # A long text goes in windows of the length that it was trained on, each with some context.
                first = max(0, len(weights) - self._length // 4)
                window = torch.tensor([ids[first : first + self._length]], device=placement.device)
                (found,) = token_weights(self._model, {"input_ids": window}, placement).tolist()
                weights += found[len(weights) - first :]
        if len(weights) > 1:
            weights[0] = fmean(weights[1:])  # nothing predicts a first token, so its weight was never trained
        kept = [place for place, (start, end) in enumerate(encoded["offset_mapping"]) if start < end]
        own, spans = torch.tensor(weights)[kept], [tuple(encoded["offset_mapping"][place]) for place in kept]
        return highest_in_phrase(own, spans, text) if self.whole_words else own, spans
