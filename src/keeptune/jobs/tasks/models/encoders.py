"""Loading a stock encoder, and finding the two places in each of its layers where a plug-in goes."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

from keeptune.errors import InputError, first_line, listed
from keeptune.models import files

# The outputs of attention and of the feed-forward part, before the residual is added: BERT's, DistilBERT's.
_PLACES = re.compile(r"\.layer\.\d+\.((attention\.)?output\.dropout|attention\.out_lin|ffn\.dropout)$")


def load_encoder(name: str) -> tuple[Any, Any]:
    """The frozen encoder in fp32, and its tokenizer."""
    location = str(Path(name).expanduser()) if Path(name).expanduser().is_dir() else name
    if not files.find(location, "config.json"):
        raise files.unknown_model(name, "no config.json")
    files.tensor_shapes(files.weight_files(location, "model"))
    try:
        encoder, loading = AutoModel.from_pretrained(
            location,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # a bad file surfaces as almost any type
        raise InputError(f"Cannot read {name}: {first_line(error)}.") from error
    if len(places(encoder)) != 2 * getattr(encoder.config, "num_hidden_layers", -1):
        raise InputError(
            f"{name} is a {type(encoder).__name__}, which has no place for plug-ins. Give a BERT, RoBERTa, "
            "DistilBERT or MiniLM."
        )
    if absent := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(
            f"{name} did not load: it lacks {listed(absent)}. Save it again with save_pretrained."
        )
    if tokenizer.pad_token is None:
        raise InputError(
            f"The tokenizer of {name} has no pad token. Give the one that came with the encoder."
        )
    encoder.eval().requires_grad_(False)
    for key in loading["missing_keys"]:  # the pooler is unused, but a random one would change the digest
        encoder.get_parameter(key).zero_()
    return encoder, tokenizer


def places(encoder: nn.Module) -> list[nn.Module]:
    return [module for name, module in encoder.named_modules() if _PLACES.search(f".{name}")]


def layer_norms(encoder: nn.Module) -> list[nn.Module]:
    """Those of the layers, and not the embeddings'."""
    return [
        one for name, one in encoder.named_modules() if isinstance(one, nn.LayerNorm) and ".layer." in name
    ]


def longest_row(encoder: Any, tokenizer: Any) -> int:
    # RoBERTa's positions begin after the id of its pad token.
    offset = getattr(encoder.embeddings, "padding_idx", -1) + 1
    return min(encoder.config.max_position_embeddings - offset, tokenizer.model_max_length)
