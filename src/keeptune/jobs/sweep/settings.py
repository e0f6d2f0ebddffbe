"""What a sweep was asked for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import field_validator

from keeptune.errors import InputError
from keeptune.jobs.sweep.records import BASELINE
from keeptune.methods import check_stack, find_method, method_names
from keeptune.setup.settings import Config, TuneSettings, build, configured, read_config
from keeptune.train.method import Method

EVERY_METHOD = "all"
# One of each kind: a penalty, rehearsal, and an edit of the weights.
DEFAULT_METHODS = "anchor", "replay", "weight-averaging"
# These say which arms there are and how they are judged. No arm is given them, so they may change.
OF_THE_SWEEP = {"method", "methods", "time", "budget", "strict"}

_UNITS = {"h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?) ?(h|min|m|s) ?"

Tables = Mapping[str, Mapping[str, Any]]  # each method's own settings, by its name


class SweepSettings(TuneSettings):
    time: float = 30 * 60

    @field_validator("time", mode="before")
    @classmethod
    def _seconds(cls, value: Any) -> float:
        """In Python and TOML a number is seconds. On the command line, 30 is as likely to mean minutes."""
        if isinstance(value, str) and re.fullmatch(f"(?:{_SPAN})+", value):
            value = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_SPAN, value))
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise ValueError("write a time above zero with its unit, like 90s, 30m or 1h30m")
        return value


def read_request(config: Config, arguments: Mapping[str, Any]) -> tuple[list[str], SweepSettings]:
    """The methods and stacks to compare, plain first, and the settings."""
    asked = arguments.get("method") or read_config(config).get("method") or DEFAULT_METHODS
    asked = [asked] if isinstance(asked, str) else asked
    if not isinstance(asked, Sequence) or not all(isinstance(name, str) for name in asked):
        raise InputError(f'method cannot be {asked!r}. Give names, as in ["anchor", "replay+ewc"].')
    named = [name for entry in asked for name in (method_names() if entry == EVERY_METHOD else [entry])]
    stacks = list(dict.fromkeys([BASELINE, *named]))
    for stack in stacks:
        check_stack(stack.split("+"))
    settings = build(SweepSettings, config, {**arguments, "method": members(stacks)})
    if settings.probe_tokens == 0:
        raise InputError("A sweep compares measurements, which --probe-tokens 0 turns off. Leave it out.")
    return stacks, settings


def members(stacks: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for stack in stacks for name in stack.split("+")))


def make_method(name: str, table: Mapping[str, Any], config: Config = None) -> Method:
    return configured(find_method(name), table, config)
