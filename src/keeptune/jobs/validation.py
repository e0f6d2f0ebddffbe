"""Turning pydantic's complaint about settings into one that names the key and the cure."""

import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ValidationError

from keeptune.errors import InputError

Config = str | os.PathLike[str] | Mapping[str, Any] | None
S = TypeVar("S", bound=BaseModel)


def _unstacked(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return [part for name in names for part in name.split("+")]
    return value


Stack = Annotated[list[str], BeforeValidator(_unstacked)]  # "a+b" is ["a", "b"]


def validate(
    kind: type[S],
    values: Mapping[str, Any],
    config: Config,
    table: str = "",
    flags: frozenset[str] = frozenset(),
) -> S:
    """`table` is the path to `values` in the config, and `flags` are the keys that came as arguments."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key also leaves one missing, and is the better thing to point at.
        problem = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    message, place = problem["msg"].removeprefix("Value error, "), problem["loc"]
    origin = "the config" if config is None or isinstance(config, Mapping) else os.fspath(config)
    key = (table + "".join(_step(part) for part in place).lstrip(".")).rstrip(".")
    if not key:
        raise InputError(f"{message[0].upper()}{message[1:]}.")
    if problem["type"] == "extra_forbidden":
        known = _keys(kind, place[:-1])
        close = get_close_matches(str(place[-1]), known, 1)
        cure = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(known) or 'none'}."
        raise InputError(f"Unknown key {key} in {origin}. {cure}")
    if problem["type"] == "missing":
        raise InputError(f"{key} is missing from {origin}. Add it.")
    flag = re.sub(r"\[\d+\]$", "", key)  # one that repeats gives a list
    name = f"--{flag.replace('_', '-')}" if flag in flags else f"{key} in {origin}"
    if problem["type"] == "value_error" and isinstance(problem["input"], Mapping):
        raise InputError(f"{name}: {message}.")
    raise InputError(f"{name} cannot be {problem['input']!r}: {message[0].lower()}{message[1:]}.")


def configured(kind: Any, table: Mapping[str, Any] | None, config: Config, within: str = "") -> Any:
    """The method of that class, with the settings in its table. `within` is the path to [methods]."""
    return kind(validate(kind.Settings, table or {}, config, f"{within}methods.{kind.name}."))


def _step(part: int | str) -> str:
    """People count the entries of a list from 1."""
    return f"[{part + 1}]" if isinstance(part, int) else f".{part}"


def _keys(kind: type[BaseModel], place: Sequence[int | str]) -> list[str]:
    for part in place:
        if field := kind.model_fields.get(str(part)):
            inside = (field.annotation, *get_args(field.annotation))
            kind = next((one for one in inside if isinstance(one, type) and issubclass(one, BaseModel)), kind)
    return [field.alias or name for name, field in kind.model_fields.items()]
