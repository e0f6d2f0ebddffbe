"""The model that a study's first stage starts from, and its tokenizer."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from keeptune import progress
from keeptune.errors import InputError, first_line
from keeptune.inputs.encode import Encoder, plain_text
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Row
from keeptune.jobs.study import scratch
from keeptune.jobs.study.datasets import reading_key
from keeptune.jobs.study.schema import StudyPlan
from keeptune.models import files
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource
from keeptune.processes import on_first
from keeptune.runs.atomic import replacing
from keeptune.runs.cache import cached
from keeptune.seeds import keyed_seed, short_hash
from keeptune.setup.checks import require_known_tokens

_CHARACTERS_FOR_A_TOKENIZER = 20_000_000  # from each data set


class Origin:
    """`identity` tells it from any other, given the seed."""

    def __init__(self, plan: StudyPlan, texts: Sequence[Reader], kept: Path | None, name: str) -> None:
        """`texts` train the tokenizer, unless the folder `kept` already has that one."""
        model, self._plan_name = plan.model, name
        self.pretrained: ModelSource | None = None
        self._source: ModelSource | None = None
        self._trained: tuple[Path, str] | None = None  # the tokenizer's folder, and its name in `kept`
        if model.config is None:
            self._source = source = ModelSource(model.pretrained or model.like or "")
            if source.labels:
                raise InputError(f"model in {name} is a classifier. Give a causal language model.")
            tokenizer, self._config = source.tokenizer, source.config
            self.pretrained = source if model.pretrained else None
            self.name = source.name if model.pretrained else f"{source.name}, from scratch"
            self.identity: Any = source.digest if model.pretrained else _config_of(source)
        else:
            tokenizer = self._tokenizer(texts, model.vocabulary, kept)
            self.name, self.identity = f"{model.config['model_type']}, from scratch", model.config
        try:
            if model.config is not None:
                self._config = scratch.make_config(model.config, tokenizer, plan.max_length)
            with torch.device("meta"):
                self.parameters: int = (
                    self.pretrained.parameters
                    if self.pretrained
                    else scratch.fresh_model(self._config, 0).num_parameters()
                )
        except Exception as error:  # each family checks its sizes in its own way
            raise InputError(f"model in {name} cannot be built: {_whole(error)}. Mend it.") from error
        self.encoder = Encoder(tokenizer)
        text = self._config.get_text_config()
        self.vocabulary: int = text.vocab_size
        self.context_length: int = getattr(text, "max_position_embeddings", None) or plan.max_length
        if plan.max_length > self.context_length:
            raise InputError(f"max_length in {name} is over the model's {self.context_length}. Lower it.")

    def require_known(self, tokens: Collection[int]) -> None:
        if self._source:
            require_known_tokens(sorted(tokens), self.encoder, self._source)

    def load(self, placement: Placement, seed: int) -> Any:
        if self.pretrained:
            return self.pretrained.load(placement, torch.float32, merge=True)
        model = scratch.fresh_model(self._config, keyed_seed(seed, "weights"))
        try:
            model(input_ids=torch.arange(4)[None], use_cache=False)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(
                f"model in {self._plan_name} cannot run: {_whole(error)}. Its sizes must fit each other, "
                "and those that it leaves to their defaults, such as num_key_value_heads."
            ) from error
        return placement.place(model)

    @on_first
    def keep_tokenizer(self, kept: Path) -> None:
        """Another release of the tokenizers library might train another, and no stored stage would fit it."""
        if self._trained and not (target := kept / self._trained[1]).exists():
            kept.mkdir(exist_ok=True)
            with replacing(target) as partial:
                shutil.copytree(self._trained[0], partial)

    def _tokenizer(self, texts: Sequence[Reader], vocabulary: int, kept: Path | None) -> Any:
        def write(folder: Path) -> None:
            progress.note(f"Training a tokenizer of {vocabulary:,} tokens.")
            scratch.train_tokenizer(_sample(texts), vocabulary).save_pretrained(folder)

        key = [vocabulary, [reading_key(reader) for reader in texts]]
        name = short_hash(key)
        folder = kept / name if kept and (kept / name).is_dir() else cached("tokenizer", key, write)
        self._trained = folder, name
        return AutoTokenizer.from_pretrained(folder)


def _config_of(source: ModelSource) -> dict[str, Any]:
    """As its file has it: what transformers makes of that changes with its releases."""
    while source.adapter and source.base:
        source = source.base
    path = files.find(source.location, "config.json")
    assert path
    return files.read_json(path)


def _sample(readers: Sequence[Reader]) -> Iterator[str]:
    for reader in readers:
        characters = 0
        for row in reader:
            if isinstance(row, Row):
                yield (text := plain_text(row.content, None, "\n"))
                if (characters := characters + len(text)) >= _CHARACTERS_FOR_A_TOKENIZER:
                    break


def _whole(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or first_line(error)
