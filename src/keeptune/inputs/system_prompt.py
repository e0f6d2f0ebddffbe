"""The system prompt that a model is trained with, and shipping it as its chat template's default."""

import copy
import json
import re
from collections.abc import Iterable
from typing import Any

from keeptune.inputs.rows import Conversation, Row, Skipped

# The prompt goes between these as a JSON string, which Jinja reads alike. Jinja drops the last line break.
_BEFORE = (
    "{%- if messages and messages[0]['role'] != 'system' %}{%- set messages = [{'role': 'system', 'content': "
)
_AFTER = "}] + messages %}{%- endif %}\n"
_DEFAULT = re.compile(rf'\A{re.escape(_BEFORE)}("(?:[^"\\]|\\.)*"){re.escape(_AFTER)}')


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

    def changed(template: str) -> str:
        default = _BEFORE + json.dumps(system, ensure_ascii=False) + _AFTER if system else ""
        return default + _DEFAULT.sub("", template)

    other = copy.copy(tokenizer)
    named = isinstance(templates, dict)
    other.chat_template = (
        {key: changed(one) for key, one in templates.items()} if named else changed(templates)
    )
    return other


def default_system(tokenizer: Any) -> str | None:
    """The prompt that `with_default_system` put in its template."""
    found = _DEFAULT.match(tokenizer.get_chat_template()) if tokenizer.chat_template else None
    return json.loads(found[1], strict=False) if found else None
