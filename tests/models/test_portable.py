import copy
import json

import pytest
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from keeptune.models.portable import _add_old_rope_keys


def rope_settings(config):
    """Of a config and its parts. `type` is the old name of `rope_type`, and is read in the same way."""
    own = {key: value for key, value in (config.get("rope_parameters") or {}).items() if key != "type"}
    parts = {key: part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)}
    return own, {key: rope_settings(part) for key, part in parts.items()}


@pytest.mark.slow
def test_the_old_keys_change_no_architectures_positions():
    names = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    }
    read = {}
    for name in sorted(names):
        try:
            saved = json.loads(CONFIG_MAPPING[name]().to_json_string())
            before = CONFIG_MAPPING[name].from_dict(copy.deepcopy(saved))
        except Exception:  # a few have no defaults, or need another library
            continue
        _add_old_rope_keys(saved)
        read[name] = [rope_settings(one.to_dict()) for one in (before, type(before).from_dict(saved))]
    assert {"gemma3", "gemma4", "gpt_oss", "llama", "modernbert"} <= read.keys()
    assert {name: both for name, both in read.items() if both[0] != both[1]} == {}
