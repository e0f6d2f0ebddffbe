"""A model with fresh weights, and a tokenizer trained on the spot."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
)

from keeptune.errors import InputError
from keeptune.models.modes import seeded

_END = "<|endoftext|>"
SMALLEST_VOCABULARY = 257  # every byte, and the end token
_OF_THE_TOKENIZER = "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"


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
    """Transformers would take a misspelt key without a word, and build a model of the default size."""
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
        if key in _OF_THE_TOKENIZER:
            raise InputError(f"{where}.{key} comes from the tokenizer. Remove it; see model.vocabulary.")
        if key not in known:
            close = get_close_matches(key, known, 1)
            cure = f"Did you mean {close[0]}?" if close else f"See {CONFIG_MAPPING[kind].__name__}."
            raise InputError(f"Unknown key {where}.{key}. {cure}")


def make_config(values: Mapping[str, Any], tokenizer: Any, length: int) -> Any:
    kind = CONFIG_MAPPING[values["model_type"]]
    positions = kind.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    given = {kind.attribute_map.get(key, key): value for key, value in values.items() if key != "model_type"}
    end = tokenizer.eos_token_id
    # A pad token's embedding gets no gradient, and this one is also the end token.
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
    return kind(**{positions: length} | given | tokens)


def fresh_model(config: Any, seed: int) -> Any:
    with seeded(seed):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model.eval().requires_grad_(False)
