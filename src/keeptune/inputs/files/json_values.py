"""JSON text -> values, with numbers as they were spelled and nesting within the limit."""

import json
from typing import Any

from keeptune.inputs.files import limits


class Number(str):
    """A JSON number as it was spelled: the answer 1.50 is not 1.5."""

    __slots__ = ()


class RepeatedKey(Exception):
    """Parsers keep the last of two equal keys, which would lose the first without a word."""


REPEATED_KEY = "a key occurs twice in one JSON object; keep one of the two"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise RepeatedKey
    return fields


# Python and pandas write NaN for a missing value. Raw tabs and line ends in a string are unambiguous.
DECODER = json.JSONDecoder(
    parse_float=Number,
    parse_int=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    object_pairs_hook=_object,
    strict=False,
)


def parse(text: str) -> Any:
    """Raises `json.JSONDecodeError`, `RepeatedKey` or `limits.TooDeep`."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise limits.TooDeep from None
    check_depth(value, text)
    return value


def check_depth(value: Any, text: str) -> None:
    """Counting the brackets in the value's text spares nearly every row the walk."""
    if text.count("[") + text.count("{") <= limits.NESTING:
        return
    level = [value]
    for _ in range(limits.NESTING + 1):
        groups = [
            item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)
        ]
        if not groups:
            return
        level = [child for group in groups for child in group]
    raise limits.TooDeep


def fault(error: json.JSONDecodeError) -> str:
    message = error.msg.removesuffix(" at").removesuffix(" starting")
    return message[0].lower() + message[1:]


def is_turn(value: Any) -> bool:
    """Whether this is one turn of a chat, in OpenAI's, Google's or ShareGPT's spelling."""
    return isinstance(value, dict) and (
        ("role" in value and ("content" in value or "tool_calls" in value or "parts" in value))
        or (value.get("author") in ("user", "assistant", "bot") and "content" in value)
        or ("from" in value and "value" in value)
    )
