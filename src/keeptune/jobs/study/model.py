"""The model that a study's first stage starts from: pretrained, or with fresh weights and a new tokenizer."""

import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from keeptune import progress
from keeptune.errors import InputError, first_line
from keeptune.inputs.encode import Encoder, plain_text
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Row
from keeptune.jobs.study.data import reader_key
from keeptune.jobs.study.plan import StudyPlan
from keeptune.models import files
from keeptune.models.modes import seeded
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource
from keeptune.processes import on_first
from keeptune.runs.atomic import replacing
from keeptune.runs.cache import cached
from keeptune.seeds import keyed_seed, short_hash
from keeptune.setup.rows import require_known_tokens

_CHARACTERS_FOR_A_TOKENIZER = 20_000_000  # from each data set
_END = "<|endoftext|>"
_SET_BY_THE_TOKENIZER = "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"


class InitialModel:
    """`identity` tells it from any other, given the seed."""

    def __init__(self, plan: StudyPlan, texts: Sequence[Reader], tokenizers: Path | None, name: str) -> None:
        """`texts` train the tokenizer, unless the folder `tokenizers` already has that one."""
        model, self._plan_name = plan.model, name
        self.pretrained: ModelSource | None = None
        self._source: ModelSource | None = None
        self._trained: tuple[Path, str] | None = None  # the tokenizer's folder, and its name in `tokenizers`
        if model.config is None:
            self._source = source = ModelSource(model.pretrained or model.like or "")
            if source.labels:
                raise InputError(f"model in {name} is a classifier. Give a causal language model.")
            source.require_trainable()
            tokenizer, self._config = source.tokenizer, source.config
            self.pretrained = source if model.pretrained else None
            self.name = source.name if model.pretrained else f"{source.name}, from scratch"
            self.identity: Any = source.digest if model.pretrained else _config_of(source)
        else:
            tokenizer = self._tokenizer(texts, model.vocabulary, tokenizers)
            self.name, self.identity = f"{model.config['model_type']}, from scratch", model.config
        try:
            if model.config is not None:
                self._config = _make_config(model.config, tokenizer, plan.max_length)
            with torch.device("meta"):
                self.parameters: int = (
                    self.pretrained.parameters
                    if self.pretrained
                    else _fresh_model(self._config, 0).num_parameters()
                )
        except Exception as error:  # each family checks its sizes in its own way
            raise InputError(f"model in {name} cannot be built: {_one_line(error)}. Correct it.") from error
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
        model = _fresh_model(self._config, keyed_seed(seed, "weights"))
        try:
            model(input_ids=torch.arange(4)[None], use_cache=False)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(
                f"model in {self._plan_name} cannot run: {_one_line(error)}. Its sizes must fit each other, "
                "and those that it leaves to their defaults, such as num_key_value_heads."
            ) from error
        return placement.place(model)

    @on_first
    def save_tokenizer(self, tokenizers: Path) -> None:
        """Another release of the tokenizers library might train another, and no stored stage would fit it."""
        if self._trained and not (target := tokenizers / self._trained[1]).exists():
            tokenizers.mkdir(exist_ok=True)
            with replacing(target) as partial:
                shutil.copytree(self._trained[0], partial)

    def _tokenizer(self, texts: Sequence[Reader], vocabulary: int, tokenizers: Path | None) -> Any:
        def write(folder: Path) -> None:
            progress.note(f"Training a tokenizer of {vocabulary:,} tokens.")
            train_tokenizer(_sample(texts), vocabulary).save_pretrained(folder)

        key = [vocabulary, [reader_key(reader) for reader in texts]]
        name = short_hash(key)
        saved = tokenizers and tokenizers / name
        folder = saved if saved and saved.is_dir() else cached("tokenizer", key, write)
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


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or first_line(error)


def train_tokenizer(texts: Iterable[str], vocabulary: int) -> Any:
    """Byte-level BPE, so that it can encode text of any domain that it never saw."""
    rules = Tokenizer(models.BPE())
    rules.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    rules.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rules.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=rules, eos_token=_END, bos_token=_END, pad_token=_END)


def check_config(values: Mapping[str, Any], where: str) -> None:
    """Transformers would take a misspelt key silently, and build a model of the default size."""
    kind = values.get("model_type")
    if not (isinstance(kind, str) and kind in CONFIG_MAPPING) or (
        CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise InputError(f'{where}.model_type must name a causal model of transformers, such as "llama".')
    if CONFIG_MAPPING[kind] in MODEL_FOR_MASKED_LM_MAPPING and not values.get("is_decoder"):
        raise InputError(
            f"{where}.model_type is {kind}, which would see the token that it predicts. Set is_decoder = "
            'true, or choose a causal model, such as "llama".'
        )
    known = {*CONFIG_MAPPING[kind]().to_dict(), *CONFIG_MAPPING[kind].attribute_map}
    for key in values:
        if key in _SET_BY_THE_TOKENIZER:
            raise InputError(f"{where}.{key} comes from the tokenizer. Remove it; see model.vocabulary.")
        if key not in known:
            close = get_close_matches(key, known, 1)
            cure = f"Did you mean {close[0]}?" if close else f"See {CONFIG_MAPPING[kind].__name__}."
            raise InputError(f"Unknown key {where}.{key}. {cure}")


def _make_config(values: Mapping[str, Any], tokenizer: Any, length: int) -> Any:
    kind = CONFIG_MAPPING[values["model_type"]]
    positions = kind.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    given = {kind.attribute_map.get(key, key): value for key, value in values.items() if key != "model_type"}
    end = tokenizer.eos_token_id
    # A pad token's embedding gets no gradient, and this one is also the end token.
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
    return kind(**{positions: length} | given | tokens)


def _fresh_model(config: Any, seed: int) -> Any:
    with seeded(seed):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model.eval().requires_grad_(False)
