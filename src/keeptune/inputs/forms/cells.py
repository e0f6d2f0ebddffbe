"""The values in a row's cells, as text or as parsed JSON."""

import ast
import datetime
import io
import itertools
import json
import math
import re
import shlex
import tokenize
import warnings
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from keeptune.inputs.files import json_rows, limits
from keeptune.inputs.files.json_rows import Number
from keeptune.inputs.files.records import Unusable

_SURROGATE = re.compile("[\ud800-\udfff]")


class FileFault(Exception):
    """One row shows that the file's other rows may be misread. The message says how to fix it."""


class RowFault(Exception):
    """One row cannot be used. The message says how to fix it and never quotes the row."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    """A cell as text, with LF line ends. A missing value is empty. `what` names the cell in an error."""
    if isinstance(value, str):
        # Fixed-width exports pad text with NULs.
        text = _well_formed(value.rstrip("\0"), what)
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
    if isinstance(value, Unusable):
        raise RowFault(f"{what} {value.reason}")
    kind = "a list" if isinstance(value, list | tuple) else "an object"
    raise RowFault(f"{what} holds {kind}, not text; write it as one string")


def required_text(value: Any, what: str) -> str:
    text = as_text(value, what)
    if is_blank(text):
        raise RowFault(f"{what} is empty; fill it in or remove the row")
    return text


def _well_formed(text: str, what: str) -> str:
    if text.isascii() or not (surrogate := _SURROGATE.search(text)):
        return text
    # Python's "surrogateescape" decoding keeps a stray byte as one of these.
    if "\udc80" <= surrogate[0] <= "\udcff":
        raise RowFault(f"{what} holds bytes that are not UTF-8, or a lone surrogate; retype that character")
    raise RowFault(f"{what} holds a lone surrogate, as when an emoji is cut in two; remove it")


def structured(value: Any, what: str) -> Any:
    """Parse a list or object, which a table can hold only as a JSON string."""
    if not isinstance(value, str):
        return value
    try:
        return json_rows.parse(value)
    except json_rows.RepeatedKey:
        raise RowFault(f"in {what}, {json_rows.REPEATED_KEY}") from None
    except json.JSONDecodeError as error:
        parsed = _python_literal(value)
        if parsed is None:
            raise RowFault(
                f"{what} is not valid JSON ({json_rows.describe_error(error)}); correct it"
            ) from None
        return parsed


def _python_literal(text: str) -> Any:
    """pandas writes a list into a CSV cell with Python's quotes. Nothing in it is run."""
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


def as_json_data(value: Any, what: str, depth: int = 0) -> Any:
    """Plain JSON data with real numbers, for a chat template to print: tools and their arguments."""
    if depth > limits.NESTING:
        raise limits.TooDeep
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


def flag(role: str, name: str) -> str:
    """The `--column` flag as it must be typed in a shell."""
    return f"--column {shlex.quote(f'{role}={name}')}"
