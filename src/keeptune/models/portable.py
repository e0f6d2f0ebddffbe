"""Making a saved model's files readable by transformers 4.57, and by the converters to GGUF.

Transformers 5 moved some settings. Readers of the old places raise, or silently take their defaults.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from keeptune.inputs.system_prompt import default_system, template_with
from keeptune.models.files import read_json

_LAYERED_IN_4_57 = "gemma3_text", "gemma3n_text", "olmo3"


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's object, and write it back. A missing file stays missing."""
    content = read_json(path) if path.exists() else {}
    yield content
    if path.exists():
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def make_portable(folder: Path, tokenizer: Any) -> None:
    with editing(folder / "config.json") as config:
        _add_old_rope_keys(config)
    with editing(folder / "tokenizer_config.json") as settings:
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Only tokenizer.json still says these, and Llama's and Gemma's old classes overrule it.
        framed, bare = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
        settings["add_bos_token"] = framed[:1] == [tokenizer.bos_token_id] != bare[:1]
        settings["add_eos_token"] = framed[-1:] == [tokenizer.eos_token_id] != bare[-1:]
    # Without SentencePiece's own file, a converter takes its vocabulary for a byte-level one.
    pieces = Path(getattr(tokenizer, "vocab_file", None) or "")
    if pieces.name == "tokenizer.model" and pieces.is_file():
        shutil.copyfile(pieces, folder / pieces.name)


def copy_processor_template(file: Path, folder: Path, tokenizer: Any) -> None:
    """A processor reads this older file in place of the tokenizer's template, so the two must agree.

    A base may give its processor a template of its own, for pictures. That one stays, and takes the system
    prompt, unless `tokenizer` has another template than the base's.
    """
    template = read_json(file).get("chat_template") or ""
    if tokenizer.chat_template:
        own = tokenizer.get_chat_template()
        versions = own, _tokenizers_template(file.parent) or template
        replaced = len({template_with(one, None, tokenizer) for one in versions}) > 1
        template = template_with(template, default_system(tokenizer), tokenizer)
        if replaced or template == own:
            return
    (folder / file.name).write_text(json.dumps({"chat_template": template}, indent=2), encoding="utf-8")


def _tokenizers_template(folder: Path) -> str | None:
    jinja, config = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    if jinja.is_file():
        return jinja.read_text(encoding="utf-8")
    found = read_json(config).get("chat_template") if config.is_file() else None
    return found if isinstance(found, str) else None


def _add_old_rope_keys(config: dict[str, Any]) -> None:
    for name, part in config.items():
        if name.endswith("_config") and isinstance(part, dict):
            _add_old_rope_keys(part)
    rope = dict(config.get("rope_parameters") or {})
    # Later families with settings for each kind of layer never had the old keys, and misread them.
    if "full_attention" in rope and config.get("model_type") in _LAYERED_IN_4_57:
        if local := (rope.get("sliding_attention") or {}).get("rope_theta"):
            config["rope_local_base_freq"] = local
        rope = dict(rope["full_attention"] or {})
    if "rope_theta" not in rope:
        return
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type") == "longrope" and config.get("model_type") == "phi3":  # it allows no other keys
        config["rope_scaling"] = {"type": "longrope"} | {
            key: rope[key] for key in ("short_factor", "long_factor")
        }
    elif rope.get("rope_type", "default") not in ("default", "axial") or "mrope_section" in rope:
        config["rope_scaling"] = {"type": rope["rope_type"]} | rope
