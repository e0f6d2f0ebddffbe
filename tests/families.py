"""Tiny random models of real families, each with its real chat template as TRL ships it."""

import copy
import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
WORDS = 448
_CONTROL = re.compile(r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
PROCESSOR = "preprocessor_config.json"
OTHER_TOWERS = re.compile("vision|visual|audio|projector|connector")
ROWS = [
    {"prompt": f"Where is parcel {number * 37}?", "completion": f"In depot {number % 7}."}
    for number in range(12)
]

_IDS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0}
_BLOCK = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_DENSE = _IDS | _BLOCK | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512}
_SLIDING = _DENSE | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_EYE = _BLOCK | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
_QWEN_EYE = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
_QWEN_EYE |= {"patch_size": 2, "num_position_embeddings": 16}
_QWEN_3_5 = _DENSE | _DELTA_NET
_QWEN_3_5 |= {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
_GEMMA_4 = {"vocab_size_per_layer_input": WORDS, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}


@dataclass(frozen=True)
class Family:
    title: str  # as in the docs' table
    template: str | None
    config: dict
    end: str = tiny.EOS


def _seeing(text, vision, **more):
    return {"text_config": text, "vision_config": vision, **more}


FAMILIES = {
    "llama": Family("Llama 3", "llama3_1", _DENSE, "<|eot_id|>"),
    "mllama": Family(
        "Llama 3.2 Vision",
        "llama3_2",
        _seeing(
            _DENSE
            | {"cross_attention_layers": [1], "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
            _EYE
            | {"num_global_layers": 1, "attention_heads": 2, "vision_output_dim": 64}
            | {"intermediate_layers_indices": [0]},
        ),
        "<|eot_id|>",
    ),
    "llama4": Family(
        "Llama 4",
        "llama3_2",
        _seeing(
            _DENSE | _LOCAL_EXPERTS | {"intermediate_size_mlp": 32},
            _EYE | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        ),
        "<|eot_id|>",
    ),
    "qwen2": Family("Qwen2.5", "qwen2_5", _DENSE, "<|im_end|>"),
    "qwen3": Family("Qwen3", "qwen3", _DENSE, "<|im_end|>"),
    "qwen3_moe": Family("Qwen3 MoE", "qwen3", _DENSE | _EXPERTS, "<|im_end|>"),
    "qwen3_next": Family(
        "Qwen3-Next", "qwen3_instruct_2507", _DENSE | _SHARED_EXPERT | _DELTA_NET, "<|im_end|>"
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        "qwen3_vl",
        _seeing(_DENSE | {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}}, _QWEN_EYE),
        "<|im_end|>",
    ),
    "qwen3_5": Family("Qwen3.5", "qwen3_5_think", _seeing(_QWEN_3_5, _QWEN_EYE), "<|im_end|>"),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE", "qwen3_6", _seeing(_QWEN_3_5 | _SHARED_EXPERT, _QWEN_EYE), "<|im_end|>"
    ),
    "gemma2": Family("Gemma 2", "gemma", _SLIDING),
    "gemma3_text": Family("Gemma 3, text only", "gemma3", _SLIDING),
    "gemma3": Family("Gemma 3", "gemma3", _seeing(_SLIDING, _EYE, mm_tokens_per_image=4)),
    "gemma4": Family(
        "Gemma 4",
        "gemma4",
        _seeing(
            _SLIDING | _GEMMA_4 | {"final_logit_softcapping": 30.0},
            _BLOCK | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
        ),
    ),
    "mistral": Family("Mistral", "mistral", _DENSE | {"sliding_window": 16}),
    "mistral3": Family(
        "Mistral 3",
        "mistral_v3",
        _seeing(_DENSE | {"model_type": "mistral"}, _EYE | {"model_type": "pixtral", "head_dim": 16}),
    ),
    "mixtral": Family("Mixtral", "mistral", _DENSE | _LOCAL_EXPERTS | {"output_router_logits": True}),
    "gpt_oss": Family("gpt-oss", "gptoss", _SLIDING | _LOCAL_EXPERTS, "<|return|>"),
    "phi3": Family("Phi-3.5", "phi3_5", _DENSE | {"original_max_position_embeddings": 512}),
    "olmo3": Family("OLMo 3", "olmo3_instruct", _SLIDING),
    "granite": Family("Granite", "smollm2", _DENSE | {"logits_scaling": 8.0}, "<|im_end|>"),
    "granitemoehybrid": Family(
        "Granite 4 hybrid",
        "smollm2",
        _DENSE
        | _MAMBA
        | _LOCAL_EXPERTS
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
        "<|im_end|>",
    ),
    "lfm2": Family(
        "LFM2",
        "lfm2",
        _DENSE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
        "<|im_end|>",
    ),
    "smolvlm": Family("SmolVLM", "smolvlm", _seeing(_DENSE, _EYE, pad_token_id=0), "<end_of_utterance>"),
    "mamba2": Family(
        "Mamba-2",
        None,
        _IDS
        | {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16}
        | {"state_size": 8, "n_groups": 1, "chunk_size": 16},
    ),
}


def tokenizer(template, end=tiny.EOS):
    source = template and (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    words = tiny.tokenizer(source)
    words.add_tokens(sorted({*_CONTROL.findall(source or ""), end}), special_tokens=True)
    words.add_tokens(["<think>", "</think>"])
    words.eos_token = end
    return words


@cache
def _published_class(name):
    auto = transformers.models.auto.modeling_auto
    names = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return getattr(transformers, names[name])


def model(name, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **copy.deepcopy(FAMILIES[name].config | changes))
    return _published_class(name)(config).eval()


def save(name, folder, dtype=torch.bfloat16, **changes):
    family = FAMILIES[name]
    tiny.save(folder, model(name, **changes).to(dtype), tokenizer(family.template, family.end))
    if "vision_config" in family.config:
        (folder / PROCESSOR).write_text(json.dumps({"size": {"height": 28, "width": 28}}))
    return folder


def plainly_loaded(folder):
    """As TRL and vLLM do it: by the class that the config names."""
    kind = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    loaded = kind.from_pretrained(folder, dtype=torch.float32)
    if getattr(loaded.config, "output_router_logits", False):
        loaded.config.output_router_logits = False  # it would add to the loss, and make generating fail
    return loaded


def tensors(folder):
    return load_file(folder / "model.safetensors")
