"""A study's plan: what it may hold, reading it over the plans that it extends, and its arms.

docs/study.md describes each key.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from keeptune.errors import InputError
from keeptune.methods import check_stack
from keeptune.setup.settings import Stack, Tracker, build, configured, read_config, validate
from keeptune.train.loop import Decay
from keeptune.train.method import Method

PlanSource = str | os.PathLike[str] | Mapping[str, Any]
_BUILT_IN = Path(__file__).parent / "plans"
_MOST_EXTENDS = 8
LABEL = "label"  # the one variable that no stage need use: it names the arm's method in the results


class PlanTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would read `lora = true` as rank 1."""
        if isinstance(value, bool):
            kind = cls.model_fields[info.field_name or ""].annotation
            if {int, float} & {kind, *get_args(kind)}:
                raise ValueError("give a number")
        return value


class ModelPlan(PlanTable):
    pretrained: str | None = None
    like: str | None = None  # that model's config and tokenizer, with fresh weights
    config: dict[str, Any] | None = None
    vocabulary: int = Field(1024, ge=257)  # every byte, and the end token
    tokenizer_data: list[str] = []

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(given is not None for given in (self.pretrained, self.like, self.config)) != 1:
            raise ValueError("give exactly one of pretrained, like and config")
        if self.config is None and self.model_fields_set & {"vocabulary", "tokenizer_data"}:
            raise ValueError("vocabulary and tokenizer_data go with config; a named model has its tokenizer")
        return self


class DataPlan(PlanTable):
    source: str | None = None
    stream_rows: int | None = Field(None, ge=1)
    use: Literal["both", "train", "probe"] = "both"
    columns: dict[str, str] = {}
    encoding: str | None = None
    group_by: str | None = None


class Portion(PlanTable):
    """A stage's part of one data set."""

    name: str
    size: int | None = Field(None, ge=1)  # the set's first tokens stand for all of it
    start: float = Field(0.0, ge=0, le=1, alias="from")
    end: float = Field(1.0, ge=0, le=1, alias="to")
    tokens: int | None = Field(None, ge=0)
    share: float | None = Field(None, ge=0, lt=1)  # of the stage's tokens

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.start > self.end:
            raise ValueError(f"from ({self.start:g}) is past to ({self.end:g}); swap them")
        if self.tokens is not None and self.share is not None:
            raise ValueError("give tokens or share, not both")
        return self


class Stop(PlanTable):
    probe: str
    patience: int = Field(1, ge=1)
    every: int | None = Field(None, ge=1)  # steps between validations; by default an epoch
    below: float | None = None


class StageSettings(PlanTable):
    name: str
    data: list[Portion] = Field(min_length=1)
    lr: float = Field(gt=0)
    epochs: int = Field(1, ge=1)
    stop: Stop | None = None
    method: Stack = Field(["plain"], min_length=1)
    methods: dict[str, dict[str, Any]] = {}
    lora: int = Field(0, ge=0)
    embeddings: bool = False  # under LoRA, also train whole what it does not adapt
    batch_size: int | None = Field(None, ge=1)
    warmup: float = Field(0.05, ge=0, le=1)
    decay: Decay = "linear"
    beta2: float = Field(0.95, gt=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: float = Field(1.0, ge=0)

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for name in self.methods.keys() - set(self.method):
            raise ValueError(f"methods.{name} is given, but the stage does not use {name}; add it to method")
        if self.embeddings and not self.lora:
            raise ValueError("embeddings is for LoRA; remove it, or give lora a rank")
        shares = [portion.share for portion in self.data if portion.share is not None]
        if sum(shares) >= 1 or len(shares) == len(self.data):
            raise ValueError("the shares in data must leave room for an entry that has none")
        return self


class ArmSettings(PlanTable):
    """The part of a plan that variables may change, as it is for one arm."""

    stages: list[StageSettings] = Field(min_length=1)
    retained: str | None = None
    later: str | None = None


class StudyPlan(PlanTable):
    title: str = "Study"
    model: ModelPlan
    data: dict[str, DataPlan] = Field(min_length=1)
    encoding: str | None = None  # of the methods' files, and of data sets that name none
    seeds: int = Field(1, ge=1)
    max_length: int = Field(64, ge=8)
    batch_size: int = Field(32, ge=1)
    probe_tokens: int = Field(16384, ge=1)
    inspect: bool = True
    values: dict[str, Any] = {}
    grid: list[dict[str, list[Any]]] = []
    checkpoint_every: int | None = Field(None, ge=1)
    micro_batch_tokens: int | None = Field(None, ge=1)
    device: Literal["cpu", "cuda", "mps"] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    fsdp: bool = False
    log: list[Tracker] = []
    # These are validated as ArmSettings, once an arm has filled in their variables.
    stages: list[dict[str, Any]]
    retained: str | None = None
    later: str | None = None

    @field_validator("grid", mode="before")
    @classmethod
    def _grids(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @property
    def stride(self) -> int:
        """The tokens that a block trains: all but its first."""
        return self.max_length - 1


def plan_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def plan_name(source: PlanSource) -> str:
    return "the plan" if isinstance(source, Mapping) else os.fspath(source)


def read_plan(source: PlanSource, preset: str | None, **flags: Any) -> StudyPlan:
    """Each plan overrides the one that it extends, its preset overrides it, and `flags` override all."""
    content: dict[str, Any] = {}
    offered: set[str] = set()
    for layer, folder in _layers(source, Path(), _MOST_EXTENDS):
        presets = layer.pop("presets", {})
        if not (isinstance(presets, dict) and all(isinstance(one, dict) for one in presets.values())):
            raise InputError(f"presets in {plan_name(source)} must hold tables, as in [presets.large].")
        offered |= presets.keys()
        for over in layer, presets.get(preset, {}):
            content = _merged(content, _with_local_paths(over, folder))
    if preset is not None and preset not in offered:
        raise InputError(
            f"{plan_name(source)} has no preset {preset!r}. It has: {', '.join(sorted(offered)) or 'none'}."
        )
    return build(StudyPlan, content, flags, plan_name(source))


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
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
        used = repr([(under | over).get(key) for key in ArmSettings.model_fields])
        dropped |= {name for name in names - {LABEL} if repr(f"${name}") not in used}

    def rest(table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return {key: one for key, one in table.items() if key not in dropped}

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


def _with_local_paths(content: Mapping[str, Any], folder: Path) -> dict[str, Any]:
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


@dataclass(frozen=True)
class ArmPlan:
    """One choice of the variables' `values`. `retained` and `later` name the probes that it is judged on."""

    values: dict[str, Any]
    stages: list[StageSettings]
    retained: str
    later: str

    @property
    def method(self) -> str:
        taught = self.stages[max(0, len(self.stages) - 2)]
        names = [name for name in taught.method if name != "plain"]
        adapter = ["lora"] if taught.lora and "relora" not in names else []
        return str(self.values.get(LABEL) or "+".join(adapter + names) or "plain")


def plan_arms(plan: StudyPlan, overrides: Mapping[str, Any], origin: str) -> list[ArmPlan]:
    """An override replaces a variable's choices wherever the plan sets them."""
    grids = [{name: [value] for name, value in plan.values.items()} | grid for grid in plan.grid or [{}]]
    variables = {name for grid in grids for name in grid}
    for name in overrides.keys() - variables:
        raise InputError(f"--set {name}: {origin} has no such variable. It has: {_listed(variables)}.")
    given = {name: list(one) if isinstance(one, list | tuple) else [one] for name, one in overrides.items()}
    arms: dict[str, ArmPlan] = {}
    for grid in (grid | given for grid in grids):
        for name in (name for name, choices in grid.items() if not choices):
            raise InputError(f"grid.{name} in {origin} has no values. Give it at least one.")
        for choices in product(*grid.values()):
            values = dict(zip(grid, choices, strict=True))
            arms.setdefault(json.dumps(values, sort_keys=True, default=str), _arm(plan, values, origin))
    return list(arms.values())


def stage_methods(stage: StageSettings, origin: str = "", table: str = "") -> list[Method]:
    try:
        kinds = check_stack(stage.method)
    except InputError as error:
        raise InputError(f"{table}method in {origin}: {error}") from None
    return [configured(kind, stage.methods.get(name), origin, table) for name, kind in kinds.items()]


def _arm(plan: StudyPlan, values: dict[str, Any], origin: str) -> ArmPlan:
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

    settings = validate(
        ArmSettings, filled(plan.model_dump(include=set(ArmSettings.model_fields)), ""), origin
    )
    for name in sorted(unused):
        raise InputError(
            f'The variable {name} in {origin} changes nothing. Use it as "${name}", or remove it.'
        )
    stages = settings.stages
    retained = settings.retained or stages[max(0, len(stages) - 2)].data[0].name
    arm = ArmPlan(values, stages, retained, settings.later or stages[-1].data[0].name)
    _check_names(plan, arm, origin)
    return arm


def _check_names(plan: StudyPlan, arm: ArmPlan, origin: str) -> None:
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
