"""From a plan's variables to its arms, each with its stages spelt out and checked."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from keeptune.errors import InputError
from keeptune.jobs.study.schema import Course, StagePlan, StudyPlan
from keeptune.methods import check_stack
from keeptune.setup.settings import configured, validate
from keeptune.train.method import Method

LABEL = "label"  # the one variable that no stage need use: it names the arm's method in the results


@dataclass(frozen=True)
class Arm:
    values: dict[str, Any]
    stages: list[StagePlan]
    retained: str
    later: str

    @property
    def method(self) -> str:
        taught = self.stages[max(0, len(self.stages) - 2)]
        names = [name for name in taught.method if name != "plain"]
        adapter = ["lora"] if taught.lora and "relora" not in names else []
        return str(self.values.get(LABEL) or "+".join(adapter + names) or "plain")


def plan_arms(plan: StudyPlan, overrides: Mapping[str, Any], origin: str) -> list[Arm]:
    """An override replaces a variable's choices wherever the plan sets them."""
    grids = [{name: [value] for name, value in plan.values.items()} | grid for grid in plan.grid or [{}]]
    variables = {name for grid in grids for name in grid}
    for name in overrides.keys() - variables:
        raise InputError(f"--set {name}: {origin} has no such variable. It has: {_listed(variables)}.")
    given = {name: list(one) if isinstance(one, list | tuple) else [one] for name, one in overrides.items()}
    arms: dict[str, Arm] = {}
    for grid in (grid | given for grid in grids):
        for name in (name for name, choices in grid.items() if not choices):
            raise InputError(f"grid.{name} in {origin} has no values. Give it at least one.")
        for choices in product(*grid.values()):
            values = dict(zip(grid, choices, strict=True))
            arms.setdefault(json.dumps(values, sort_keys=True, default=str), _arm(plan, values, origin))
    return list(arms.values())


def stage_methods(stage: StagePlan, origin: str = "", table: str = "") -> list[Method]:
    try:
        kinds = check_stack(stage.method)
    except InputError as error:
        raise InputError(f"{table}method in {origin}: {error}") from None
    return [configured(kind, stage.methods.get(name), origin, table) for name, kind in kinds.items()]


def _arm(plan: StudyPlan, values: dict[str, Any], origin: str) -> Arm:
    unused = set(values) - {LABEL}

    def filled(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: filled(one, f"{key}.{name}".lstrip(".")) for name, one in value.items()}
        if isinstance(value, list):
            return [filled(one, f"{key}[{place}]") for place, one in enumerate(value, 1)]
        if not (isinstance(value, str) and value.startswith("$")):
            return value
        if value[1:] not in values:
            raise InputError(
                f"{key} in {origin} is {value}, which has no value. Add it to [values], or use one of: "
                f"{_listed(values)}."
            )
        unused.discard(value[1:])
        return values[value[1:]]

    course = validate(Course, filled(plan.model_dump(include=set(Course.model_fields)), ""), origin)
    for name in sorted(unused):
        raise InputError(
            f'The variable {name} in {origin} changes nothing. Use it as "${name}", or remove it.'
        )
    stages = course.stages
    arm = Arm(
        values,
        stages,
        course.retained or stages[max(0, len(stages) - 2)].data[0].name,
        course.later or stages[-1].data[0].name,
    )
    _check_names(plan, arm, origin)
    return arm


def _check_names(plan: StudyPlan, arm: Arm, origin: str) -> None:
    def require(key: str, name: str, uses: Sequence[str]) -> None:
        fit = [one for one, data in plan.data.items() if data.use in uses]
        if name not in fit:
            fault = f'has use = "{plan.data[name].use}"' if name in plan.data else "is not under [data]"
            raise InputError(f"{key} in {origin} is {name!r}, which {fault}. Choose from: {_listed(fit)}.")

    for number, stage in enumerate(arm.stages, 1):
        table = f"stages[{number}]."
        for place, portion in enumerate(stage.data, 1):
            require(f"{table}data[{place}].name", portion.name, ("both", "train"))
        if stage.stop:
            require(f"{table}stop.probe", stage.stop.probe, ("both",))
        stage_methods(stage, origin, table)
    for key, name in ("retained", arm.retained), ("later", arm.later):
        require(key, name, ("both", "probe"))
    for name in plan.model.tokenizer_data:
        require("model.tokenizer_data", name, ("both", "train"))


def _listed(names: Any) -> str:
    return ", ".join(sorted(names)) or "none"
