"""The system prompt that a model is trained with, and shipping it as its chat template's default."""

import copy
import json
import re
from collections.abc import Iterable
from typing import Any

from keeptune.inputs.chat import reads_parts_only
from keeptune.inputs.rows import Conversation, Row, Skipped

# The prompt goes between these as JSON, which Jinja reads alike. Jinja drops the last line break.
_BEFORE = (
    "{%- if messages and messages[0]['role'] != 'system' %}{%- set messages = [{'role': 'system', 'content': "
)
_AFTER = "}] + messages %}{%- endif %}\n"
_TEXT = (
    r'(?:\[\{"type": "text", "text": )?("(?:[^"\\]|\\.)*")(?:\}\])?'  # alone, or as the one part of a list
)
_DEFAULT = re.compile(rf"\A{re.escape(_BEFORE)}{_TEXT}{re.escape(_AFTER)}")


def shared_system(rows: Iterable[Row | Skipped]) -> str | None:
    """The system prompt that every row opens with, if there is one. Most files show otherwise at once."""
    shared = None
    for row in rows:
        if not isinstance(row, Row):
            continue
        first = row.content.messages[0] if isinstance(row.content, Conversation) else {}
        if first.get("role") != "system" or shared not in (None, first["content"]):
            return None
        shared = first["content"]
    return shared or None


def with_default_system(tokenizer: Any, system: str | None) -> Any:
    """A copy whose template gives `system` to conversations that have none. "" removes an earlier one."""
    templates = tokenizer.chat_template
    if system is None or not templates:
        return tokenizer
    other = copy.copy(tokenizer)
    other.chat_template = (
        {key: template_with(one, system, tokenizer) for key, one in templates.items()}
        if isinstance(templates, dict)
        else template_with(templates, system, tokenizer)
    )
    return other


def template_with(template: str, system: str | None, tokenizer: Any) -> str:
    """With `system` as its default, or with none."""
    template = _DEFAULT.sub("", template)
    if not system:
        return template
    text = [{"type": "text", "text": system}] if reads_parts_only(tokenizer, template) else system
    return _BEFORE + json.dumps(text, ensure_ascii=False) + _AFTER + template


def default_system(tokenizer: Any) -> str | None:
    """The prompt that `with_default_system` put in its template."""
    found = _DEFAULT.match(tokenizer.get_chat_template()) if tokenizer.chat_template else None
    return json.loads(found[1], strict=False) if found else None
