"""Finding a plan, and laying it over those that it extends."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keeptune.errors import InputError
from keeptune.jobs.study.grid import LABEL
from keeptune.jobs.study.schema import Course, StudyPlan
from keeptune.setup.settings import read_config, validate

PlanSource = str | os.PathLike[str] | Mapping[str, Any]

_BUILT_IN = Path(__file__).parent / "plans"
_DEEPEST = 8


def plan_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def plan_name(source: PlanSource) -> str:
    return "the plan" if isinstance(source, Mapping) else os.fspath(source)


def read_plan(source: PlanSource, preset: str | None) -> StudyPlan:
    content: dict[str, Any] = {}
    offered: set[str] = set()
    for layer, folder in _layers(source, Path(), _DEEPEST):
        presets = layer.pop("presets", {})
        if not (isinstance(presets, dict) and all(isinstance(one, dict) for one in presets.values())):
            raise InputError(f"presets in {plan_name(source)} must hold tables, as in [presets.large].")
        offered |= presets.keys()
        for over in layer, presets.get(preset, {}):
            content = _laid_over(content, _located(over, folder))
    if preset is not None and preset not in offered:
        raise InputError(
            f"{plan_name(source)} has no preset {preset!r}. It has: {', '.join(sorted(offered)) or 'none'}."
        )
    return validate(StudyPlan, content, plan_name(source))


def _laid_over(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """What has the wrong type is passed on as it is, for the schema to refuse."""
    old, new = under.get("values", {}), over.get("values", {})
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return under | over
    inherited = under.get("grid", [])
    grids = inherited if isinstance(inherited, list) else [inherited]
    # A plan cannot remove what it inherits, so its values win over that grid, and its stages drop the rest.
    dropped = set(new)
    if "stages" in over and "stages" in under:
        names = {name for table in (old, *grids) if isinstance(table, dict) for name in table}
        course = repr([(under | over).get(key) for key in Course.model_fields])
        dropped |= {name for name in names - {LABEL} if repr(f"${name}") not in course}

    def rest(table: Any) -> Any:
        return (
            {key: one for key, one in table.items() if key not in dropped}
            if isinstance(table, dict)
            else table
        )

    return under | {"grid": list(map(rest, grids))} | over | {"values": rest(old) | new}


def _layers(source: PlanSource, folder: Path, depth: int) -> list[tuple[dict[str, Any], Path]]:
    """The plans that make this one, the most basic first, each with the folder that its paths start from."""
    if isinstance(source, Mapping):
        content = dict(source)
    else:
        path = _BUILT_IN / f"{source}.toml" if source in plan_names() else folder / Path(source).expanduser()
        if not path.is_file():
            raise InputError(
                f"There is no plan {path}. Give a TOML file, or one of: {', '.join(plan_names())}."
            )
        content, folder = read_config(path), path.parent
    if "extends" not in content:
        return [(content, folder)]
    basis = content.pop("extends")
    if not isinstance(basis, str) or not depth:
        raise InputError(f"extends in {plan_name(source)} must name another plan, and not in a circle.")
    return [*_layers(basis, folder, depth - 1), (content, folder)]


def _located(content: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A plan's data and model may lie beside it, wherever the command is run."""

    def beside(table: Any, *keys: str) -> Any:
        if not isinstance(table, dict):
            return table
        paths = {key: folder / table[key] for key in keys if isinstance(table.get(key), str)}
        return table | {key: str(path) for key, path in paths.items() if path.exists()}

    located = dict(content)
    if "model" in content:
        located["model"] = beside(content["model"], "pretrained", "like")
    if isinstance(content.get("data"), dict):
        located["data"] = {name: beside(table, "source") for name, table in content["data"].items()}
    return located
