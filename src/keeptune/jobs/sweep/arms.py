"""Which arms a sweep has, and their order."""

import hashlib
import json
import re
from collections.abc import Sequence
from itertools import product, zip_longest
from typing import Any

from keeptune.jobs.sweep.records import BASELINE, Arm
from keeptune.jobs.sweep.settings import Tables, make_method
from keeptune.methods import find_method

# Factors on the centre rate. The rate is all that plain training has, so it gets a finer ladder.
_RATES = 1, 1 / 3, 3
_PLAIN_RATES = 1, 1 / 3, 0.1, 3, 0.55, 0.18, 1.7, 0.03, 0.75, 0.42, 0.24, 0.13
_FEWEST_PLAIN_ARMS = 4

Varied = dict[str, dict[str, Any]]


def plan_arms(stacks: Sequence[str], centre: float, tables: Tables) -> list[Arm]:
    """In rounds that plain opens: wherever time runs out, no method has had more tries than plain."""
    rivals = [_arms_of(stack, centre, tables) for stack in stacks if stack != BASELINE]
    count = max([_FEWEST_PLAIN_ARMS, *map(len, rivals)])
    plain = [_arm(BASELINE, centre, factor, {}) for factor in _PLAIN_RATES[:count]]
    return [arm for arms in zip_longest(plain, *rivals) for arm in arms if arm]


def tables_of(arm: Arm, tables: Tables) -> dict[str, dict[str, Any]]:
    """The user's settings for the arm's methods, with the sweep's."""
    merged = {name: {**arm.varied.get(name, {}), **tables.get(name, {})} for name in arm.method.split("+")}
    return {name: table for name, table in merged.items() if table}


def _arms_of(stack: str, centre: float, tables: Tables) -> list[Arm]:
    strengths = product(*(enumerate(_choices(name, tables)) for name in stack.split("+")))
    # By the sum of ranks, so that rate and strength have both moved before either has moved far.
    ranked = sorted(
        product(enumerate(_RATES), strengths),
        key=lambda pair: pair[0][0] + sum(rank for rank, _ in pair[1]),
    )
    return [
        _arm(stack, centre, factor, {name: table for _, one in picks for name, table in one.items()})
        for (_, factor), picks in ranked[: len(_PLAIN_RATES)]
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
