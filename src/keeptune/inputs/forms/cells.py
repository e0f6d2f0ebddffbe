"""The values in a row's cells, as text or as parsed JSON."""

import datetime
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from keeptune.inputs.files import limits


class RowFault(Exception):
    """One row cannot be used. The message gives the cure and never quotes the row."""


class TooDeep(Exception):
    """A value is nested beyond the limit."""


class Number(str):
    """A JSON number as it was spelled: the answer 1.50 is not 1.5."""

    __slots__ = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise RowFault("a key occurs twice in one JSON object; keep one of the two")
    return fields


# Python and pandas write NaN for a missing value. Raw tabs and line ends in a string are unambiguous.
_DECODER = json.JSONDecoder(
    parse_float=Number,
    parse_int=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    object_pairs_hook=_object,
    strict=False,
)


def parse_json(text: str) -> Any:
    """Raises `json.JSONDecodeError`, `RowFault` or `TooDeep`."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise TooDeep from None
    if text.count("[") + text.count("{") > limits.NESTING:
        _check_depth(value)
    return value


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(limits.NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise TooDeep


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    """A cell as text, with LF line ends. A missing value is empty. `what` names the cell in a fault."""
    if isinstance(value, str):
        text = _well_formed(str(value), what)
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return as_text(value.decode(), what)
        except UnicodeDecodeError:
            raise RowFault(f"{what} holds bytes that are not UTF-8 text; store it as text") from None
    if getattr(value, "ndim", None) == 0:
        return as_text(value.item(), what)
    kind = "a list" if isinstance(value, list | tuple) else "an object"
    raise RowFault(f"{what} holds {kind}, not text; write it as one string")


def required_text(value: Any, what: str) -> str:
    text = as_text(value, what)
    if is_blank(text):
        raise RowFault(f"{what} is empty; fill it in or remove the row")
    return text


def _well_formed(text: str, what: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowFault(
                f"{what} holds half of a character (a lone surrogate), as when an emoji is cut in two; "
                "remove it"
            ) from None
    return text


def structured(value: Any, what: str) -> Any:
    """A list or object, which tables can hold only as a JSON string."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        parsed = _python_literal(value)
        if parsed is None:
            raise RowFault(f"{what} is not valid JSON ({json_fault(error)}); correct it") from None
        return parsed


def _python_literal(text: str) -> Any:
    """pandas writes a list into a CSV cell with Python's quotes. Nothing in it is run."""
    import ast
    import io
    import itertools
    import tokenize
    import warnings

    # The syntax tree takes far more memory than its text.
    if len(text) > 1_000_000 or not text.startswith(("[", "{")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        kinds = (token.type for token in tokenize.generate_tokens(io.StringIO(text).readline))
        # NumPy prints ['a' 'b'], which Python would join into one string.
        pairs = itertools.pairwise(kind for kind in kinds if kind != tokenize.NL)
        return None if (tokenize.STRING, tokenize.STRING) in pairs else value
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, tokenize.TokenError):
        return None


def json_fault(error: json.JSONDecodeError) -> str:
    message = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"{message[0].lower()}{message[1:]} at column {error.colno}"


def as_json_data(value: Any, what: str, depth: int = 0) -> Any:
    """Plain JSON data with real numbers, for a chat template to print: tools and their arguments."""
    if depth > limits.NESTING:
        raise TooDeep
    if isinstance(value, Number):
        try:
            return json.loads(value)
        except ValueError:
            raise RowFault(f"{what} holds a number with too many digits; write it as a string") from None
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {as_text(key, what): as_json_data(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_data(item, what, depth + 1) for item in value]
    return _well_formed(value, what) if isinstance(value, str) else as_text(value, what)
