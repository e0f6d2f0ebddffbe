"""Advice for a file whose columns have no known names. It names columns only where that can do no harm."""

import re
from collections.abc import Mapping
from typing import Any

from keeptune.inputs.files import limits
from keeptune.inputs.files.json_values import Number
from keeptune.inputs.forms import chat
from keeptune.inputs.forms.cells import FileFault, RowFault, flag
from keeptune.inputs.forms.detect import RIVALS, plain_name
from keeptune.inputs.forms.marks import bare_name, truth
from keeptune.inputs.forms.spare import may_matter

# Such a column may hold, or point at, answers that must not be learned.
_JUDGING = re.compile(
    "reject|chosen|prefer|bad|good|wrong|correct|worse|better|best|worst|negative|positive|los[ei]|win|"
    "score|rating|rank|vote|safe"
)
_NUMBERED = re.compile(r"_?(?:\d+|_[a-z])$")
_IDENTIFIER = re.compile(r"(?:.*_)?(?:id|uuid|url|date|time)|source|split")
_SPEAKER = "role", "from", "speaker", "sender"
_A_TURN_A_ROW = (
    'If each row is one turn, put those of a chat into one row, as {"messages": [TURN, ...]}. Otherwise: '
)
_IN_GENERAL = (
    "Name them with --column ROLE=NAME, where ROLE is prompt and answer, chosen and rejected for two answers "
    "to a prompt, messages for turns, or text. Several names, with commas between, make one JSON answer. "
    "A table needs a header row."
)


def cure(columns: Mapping[str, list[Any]]) -> str:
    """`columns` has each one's cells in the first rows, less the empty ones."""
    if any(plain_name(name) in _SPEAKER for name in columns):
        return _A_TURN_A_ROW + _IN_GENERAL
    flags = _flags(columns)
    return f"Name them, as in {flags}. A table needs a header row." if flags else _IN_GENERAL


def _flags(columns: Mapping[str, list[Any]]) -> str | None:
    filled = {name: cells for name, cells in columns.items() if cells}
    stems = [_NUMBERED.sub("", plain_name(name)) for name in filled]
    judged = any(_JUDGING.search(bare_name(name)) or may_matter(name) for name in filled)
    has_verdicts = any(isinstance(cell, bool) for cells in filled.values() for cell in cells)
    if judged or has_verdicts or len(set(stems)) < len(stems) or any(len(name) > 60 for name in filled):
        return None
    if nested := [name for name, cells in filled.items() if any(map(_is_nested, cells))]:
        is_chat = len(nested) == 1 and all(map(_is_chat, filled[nested[0]]))
        return f"{flag('messages', nested[0])} for turns" if is_chat else None
    texts = [name for name, cells in filled.items() if _is_text(name, cells)]
    if len(texts) == 1:
        return f"{flag('text', texts[0])} for plain text"
    if len(texts) != 2:
        return None
    backwards = plain_name(texts[0]) in RIVALS["answer"] or plain_name(texts[1]) in RIVALS["prompt"]
    prompt, answer = reversed(texts) if backwards else texts
    return f"{flag('prompt', prompt)} {flag('answer', answer)} for prompts and answers"


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, list | tuple | Mapping) or chat.holds_turns(cell)


def _is_chat(cell: Any) -> bool:
    try:
        return any(turn["role"] == "assistant" for turn in chat.read_turns(cell, ""))
    except (RowFault, FileFault, limits.TooDeep):
        return False


def _is_text(name: str, cells: list[Any]) -> bool:
    words = [cell for cell in cells if isinstance(cell, str) and not isinstance(cell, Number)]
    return not _IDENTIFIER.fullmatch(plain_name(name)) and any(
        truth(cell) is None and any(map(str.isalpha, cell)) for cell in words
    )
