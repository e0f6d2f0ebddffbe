"""Train-Attention's scorer: a transformer whose head gives each token one number.

    weight of token i = sigmoid(u·hᵢ + b)

hᵢ is the last hidden state at the token itself. The scorer has only its backbone's first layers: the later
ones describe the next token, and tell answers from other words less well. It is stored as transformers' model
for token classification with one label, whole, so it needs neither its backbone nor keeptune to load.
"""

import copy
import hashlib
import os
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from keeptune.errors import InputError, first_line
from keeptune.inputs.spans import Spans
from keeptune.jobs.facts.records import FactsFolder, ScorerResult
from keeptune.models import files
from keeptune.models.modes import evaluating, twin
from keeptune.models.placement import Placement
from keeptune.runs.checksums import require_intact
from keeptune.runs.folder import damaged

_FEWEST_LAYERS = 4


def new_scorer(backbone: Any, name: str, layers: int | Literal["all"] | None = None) -> Any:
    """It shares the frozen backbone's memory, and starts by giving every token the same weight."""
    depth = backbone.config.num_hidden_layers
    kept = depth if layers == "all" else layers or min(depth, max(_FEWEST_LAYERS, depth // 3))
    if kept > depth:
        raise InputError(f"layers is {layers}, but {name} has only {depth}. Give at most that.")
    body = twin(backbone.base_model)
    if not _shorten(body, kept) and layers:
        raise InputError(f"The layers of {name} cannot be cut short. Remove the setting layers.")
    config = copy.deepcopy(body.config)
    if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{name} cannot be a scorer: transformers has no token classifier of its family. Meta-train on "
            "another model; the scorer then serves any learner."
        )
    config.num_labels, config.classifier_dropout, config.use_cache = 1, 0.0, False
    with torch.device("meta"):
        scorer = MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)](config)
    setattr(scorer, scorer.base_model_prefix, body)
    for head in (child for child in scorer.children() if isinstance(child, nn.Linear)):
        for weight in head.to_empty(device=backbone.device).parameters():
            nn.init.zeros_(weight)
    return scorer.eval().requires_grad_(False)


def _shorten(body: Any, kept: int) -> bool:
    """Keep the first layers. False, and nothing changed, where a config could not describe the result."""
    depth, config = body.config.num_hidden_layers, body.config
    if kept == depth:
        return True
    stacks = [one for one in body.children() if isinstance(one, nn.ModuleList) and len(one) == depth]
    by_layer = {key for key, one in vars(config).items() if isinstance(one, list) and len(one) == depth}
    if len(stacks) != 1 or by_layer - {"layer_types", "no_rope_layers"}:
        return False
    del stacks[0][kept:]
    config.num_hidden_layers = kept
    for key in by_layer:
        setattr(config, key, getattr(config, key)[:kept])
    return True


def token_weights(scorer: nn.Module, inputs: dict[str, Tensor], placement: Placement) -> Tensor:
    """[rows, positions], each between 0 and 1."""
    with placement.autocast():
        return scorer(**inputs).logits[..., 0].float().sigmoid()


class Scorer:
    """A stored one. Its weights are loaded when they are first needed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = FactsFolder(path)
        self.name = os.fspath(path)
        if not self._folder.started:
            raise InputError(
                f"{self.name} is not a scorer. Give the --out folder of `keeptune facts meta-train`."
            )
        self._length = self._folder.read(ScorerResult).max_length
        self._location = str(self._folder.model)
        require_intact(self._folder.model)
        self._model: Any = None

    @cached_property
    def digest(self) -> str:
        content = hashlib.sha256(str(self._length).encode())
        for path in files.weight_files(self._location, "model"):
            with path.open("rb") as file:
                content.update(hashlib.file_digest(file, "sha256").digest())
        return content.hexdigest()

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load(AutoTokenizer)

    def _load(self, auto_class: Any, **options: object) -> Any:
        try:
            return auto_class.from_pretrained(self._location, trust_remote_code=False, **options)
        except Exception as error:  # a bad file surfaces as almost any type
            raise damaged(self._folder.model, first_line(error)) from error

    def weigh(self, text: str, placement: Placement) -> tuple[Tensor, Spans]:
        """A weight for each of the scorer's own tokens, and their characters."""
        if self._model is None:
            model = self._load(
                AutoModelForTokenClassification, dtype=placement.frozen_dtype, use_safetensors=True
            )
            self._model = model.to(placement.device)
        encoded = self._tokenizer(text, return_offsets_mapping=True, verbose=False)
        ids, weights = encoded["input_ids"], list[float]()
        with evaluating(self._model):
            while len(weights) < len(ids):
                # A long text goes in windows of the length that it was trained on, each with some context.
                first = max(0, len(weights) - self._length // 4)
                window = torch.tensor([ids[first : first + self._length]], device=placement.device)
                weights += token_weights(self._model, {"input_ids": window}, placement)[0].tolist()[
                    len(weights) - first :
                ]
        if len(weights) > 1:
            weights[0] = fmean(weights[1:])  # nothing predicts a first token, so its weight was never trained
        kept = [place for place, (start, end) in enumerate(encoded["offset_mapping"]) if start < end]
        return torch.tensor(weights)[kept], [tuple(encoded["offset_mapping"][place]) for place in kept]
