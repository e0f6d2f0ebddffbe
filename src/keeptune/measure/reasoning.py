"""Whether a model that thinks aloud still does. Tuning on plain answers can silence it at no cost in loss."""

import re
from typing import Any

from keeptune import progress
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Conversation, Row
from keeptune.measure.probes import builtin_rows
from keeptune.models.generate import generate
from keeptune.models.objectives import Objective

_OPEN, _CLOSE = "<think>", "</think>"
_NEW_TOKENS = 16


def reasons_aloud(
    model: Any, objective: Objective, encoder: Encoder, context_length: int, own: Encoder
) -> list[bool]:
    """For each built-in instruction, whether the answer opens with reasoning. Empty for other models.

    The base's `encoder` decides what is asked, and the model's `own` renders it.
    """
    if not encoder.template or _CLOSE not in str(encoder.tokenizer.chat_template):
        return []
    with builtin_rows("instructions") as reader:
        contents = [row.content for row in reader if isinstance(row, Row)]
    asked = [one.messages[0]["content"] for one in contents if isinstance(one, Conversation)]
    room = context_length - _NEW_TOKENS
    asked = [own.question(text) for text in asked if len(encoder.bare(encoder.question(text))) <= room]
    prompts = [own.bare(text)[-room:] for text in asked]
    if not prompts:
        return []
    with progress.bar("Looking for reasoning", len(prompts)) as advance:
        answers = generate(model, objective, prompts, _NEW_TOKENS, stop=own.end, advance=advance)
    # Some templates open the block themselves.
    opened = _OPEN if asked[0].rstrip().endswith(_OPEN) else ""
    return [has_reasoning(opened + own.decode(answer)) for answer in answers]


def without_reasoning(opening: str, encoder: Encoder) -> str:
    """With an empty think block after it, so that a short answer is not all thought."""
    if (
        not encoder.template
        or _CLOSE not in str(encoder.tokenizer.chat_template)
        or opening.rstrip().endswith(_CLOSE)
    ):
        return opening
    opened = opening.rstrip() if opening.rstrip().endswith(_OPEN) else opening + _OPEN
    return f"{opened}\n\n{_CLOSE}\n\n"


def after_reasoning(answer: str) -> str:
    """What follows the think block, which is nothing while that is still open."""
    return "" if is_reasoning(answer) else answer.rpartition(_CLOSE)[2]


def is_reasoning(answer: str, expected: bool = False) -> bool:
    """Where reasoning is `expected`, the template may have opened the block itself."""
    return _CLOSE not in answer and (expected or answer.lstrip().startswith(_OPEN))


def has_reasoning(answer: str) -> bool:
    return bool(re.match(rf"\s*{_OPEN}\s*(?!{_CLOSE})\S", answer))
