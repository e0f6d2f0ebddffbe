"""What a sweep was asked for, which arms it has and in what order, and what fits in its time."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from itertools import product, zip_longest
from statistics import fmean
from typing import Any

from pydantic import field_validator

from keeptune.errors import InputError
from keeptune.jobs.sweep.records import BASELINE, Arm, Pilot, SweepResult
from keeptune.methods import check_stack, find_method, method_names
from keeptune.setup.settings import Config, TuneSettings, build, configured, read_config, with_anchor_data
from keeptune.train.method import Method

EVERY_METHOD = "all"
# One of each kind: a penalty, rehearsal, and an edit of the weights.
DEFAULT_METHODS = "anchor", "replay", "weight-averaging"
# These say which arms there are and how they are judged. No arm is given them, so they may change.
SWEEP_ONLY = {"method", "methods", "time", "budget", "strict"}

_UNITS = {"h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?) ?(h|min|m|s) ?"

Tables = Mapping[str, Mapping[str, Any]]  # each method's own settings, by its name
# Factors on the centre learning rate. Plain training has nothing else to vary, so it gets more of them.
_LR_FACTORS = 1, 1 / 3, 3
_PLAIN_LR_FACTORS = 1, 1 / 3, 0.1, 3, 0.55, 0.18, 1.7, 0.03, 0.75, 0.42, 0.24, 0.13
_FEWEST_PLAIN_ARMS = 4
Varied = dict[str, dict[str, Any]]
FEWEST_STEPS = 10
# Until a method has run, an arm of it is taken to cost this many plain ones.
_UNKNOWN_COST = 2
_FEW_METHODS = 4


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
    arguments = {**arguments, "method": members(stacks)}
    settings = build(SweepSettings, config, arguments)
    if (path := arguments.get("anchor_data")) is not None:
        tables = with_anchor_data(settings.methods, settings.method, path)
        settings = build(SweepSettings, config, {**arguments, "methods": tables})
    if settings.probe_tokens == 0:
        raise InputError("A sweep compares measurements, which --probe-tokens 0 turns off. Leave it out.")
    return stacks, settings


def members(stacks: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for stack in stacks for name in stack.split("+")))


def make_method(name: str, table: Mapping[str, Any], config: Config = None) -> Method:
    return configured(find_method(name), table, config)


def plan_arms(stacks: Sequence[str], centre: float, tables: Tables) -> list[Arm]:
    """In rounds that begin with plain: wherever time runs out, no method has had more tries than plain."""
    others = [_arms_of(stack, centre, tables) for stack in stacks if stack != BASELINE]
    count = max([_FEWEST_PLAIN_ARMS, *map(len, others)])
    plain = [_arm(BASELINE, centre, factor, {}) for factor in _PLAIN_LR_FACTORS[:count]]
    return [arm for arms in zip_longest(plain, *others) for arm in arms if arm]


def tables_of(arm: Arm, tables: Tables) -> dict[str, dict[str, Any]]:
    """The user's settings for the arm's methods, with the sweep's."""
    merged = {name: {**arm.varied.get(name, {}), **tables.get(name, {})} for name in arm.method.split("+")}
    return {name: table for name, table in merged.items() if table}


def _arms_of(stack: str, centre: float, tables: Tables) -> list[Arm]:
    strengths = product(*(enumerate(_choices(name, tables)) for name in stack.split("+")))
    # By the sum of ranks, so that learning rate and strength have both moved before either has moved far.
    ranked = sorted(
        product(enumerate(_LR_FACTORS), strengths),
        key=lambda pair: pair[0][0] + sum(rank for rank, _ in pair[1]),
    )
    return [
        _arm(stack, centre, factor, {name: table for _, one in picks for name, table in one.items()})
        for (_, factor), picks in ranked[: len(_PLAIN_LR_FACTORS)]
    ]


def _choices(name: str, tables: Tables) -> list[Varied]:
    """A setting that the user gave is not varied, and choices that then come to the same are tried once."""
    fixed = tables.get(name, {})
    distinct: dict[str, Varied] = {}
    for suggested in find_method(name).sweep or ({},):
        free = {key: value for key, value in suggested.items() if key not in fixed}
        settings = make_method(name, {**free, **fixed}).settings
        stored = settings.model_dump(mode="json", include=set(free))
        distinct.setdefault(settings.model_dump_json(), {name: stored} if stored else {})
    return list(distinct.values())


def _arm(stack: str, centre: float, factor: float, varied: Varied) -> Arm:
    lr = centre if factor == 1 else float(f"{centre * factor:.1e}")
    # The name depends on the arm alone, so that a sweep that has grown finds the arms that it ran.
    name = re.sub(r"[^\w+.-]", "_", f"{stack}-lr{lr:g}")
    if varied:
        name += "-" + hashlib.sha256(json.dumps(varied, sort_keys=True).encode()).hexdigest()[:6]
    return Arm(name=name, method=stack, lr=lr, varied=varied)


def steps_that_fit(pilot: Pilot, allowance: float, methods: int, most: int) -> int:
    """`methods` counts plain too, and `most` is what `tune` would choose."""
    # Two tries show which way a method's setting should move. A short list can afford a third.
    rounds = 3 if methods <= _FEW_METHODS else 2
    plain_arms = rounds * (1 + _UNKNOWN_COST * (methods - 1))
    for_steps = (allowance - pilot.seconds) / plain_arms - pilot.fixed_seconds
    return min(most, max(FEWEST_STEPS, int(for_steps / max(pilot.step_seconds, 1e-6))))


def _expected_seconds(arm: Arm, sweep: SweepResult) -> float:
    """What the arm still needs, judging by the finished arms of its method, or else by plain training."""

    def measured(method: str) -> list[float]:
        return [other.seconds for other in sweep.with_status("done") if other.method == method]

    if own := measured(arm.method):
        whole = fmean(own)
    else:
        training = sweep.shared.steps * sweep.pilot.step_seconds
        plain = fmean(measured(BASELINE) or [sweep.pilot.fixed_seconds + training])
        whole = plain * (1 if arm.method == BASELINE else _UNKNOWN_COST)
    return max(0.0, whole - arm.seconds)


def fits_in_time(arm: Arm, sweep: SweepResult) -> bool:
    """The first arm always does: a sweep with no result would have spent its pilot on nothing."""
    return arm.name == sweep.arms[0].name or sweep.seconds + _expected_seconds(arm, sweep) <= sweep.allowance


def time_for_all(sweep: SweepResult) -> float:
    return sweep.seconds + sum(_expected_seconds(arm, sweep) for arm in sweep.with_status("not run"))
