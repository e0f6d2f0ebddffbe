"""The settings that `tasks add` and `tasks run` share."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from keeptune.errors import InputError
from keeptune.jobs.tasks.methods import find_task_method
from keeptune.jobs.tasks.records import Mode
from keeptune.setup.settings import Config, configured

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_METHOD = "merged"
DEFAULT_LENGTH = 128


class TaskSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    methods: dict[str, dict[str, Any]] = {}  # each method's own settings, by its name
    width: int | None = Field(None, ge=2)
    max_length: int | None = Field(None, ge=8)
    epochs: int = Field(5, ge=1)
    batch_size: int = Field(16, ge=1)
    lr: float | None = Field(None, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    warm_heads: bool = True
    seed: int = 0
    columns: dict[str, str] = {}
    encoding: str | None = None
    device: Literal["cpu", "cuda", "mps"] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    micro_batch_tokens: int | None = Field(None, ge=1)


def make_method(spec: str, tables: dict[str, dict[str, Any]], config: Config) -> tuple[Any, Mode]:
    """`spec` is a method's name, and perhaps what it trains, as in ewc@frozen."""
    name, _, encoder = spec.partition("@")
    kind = find_task_method(name)
    offered: tuple[Mode, ...] = getattr(kind, "encoders", ("full",))
    chosen = next((one for one in offered if encoder in ("", one)), None)
    if chosen is None:
        raise InputError(f"There is no {spec}. Choose from: {', '.join(f'{name}@{one}' for one in offered)}.")
    return configured(kind, tables.get(name), config), chosen


def label_of(method: Any, encoder: Mode) -> str:
    usual = getattr(method, "encoders", ("full",))[0]
    return method.name if encoder == usual else f"{method.name}@{encoder}"


def require_plug_ins(width: int | None, chosen: list[tuple[Any, Mode]]) -> None:
    if width and all(mode == "full" for _, mode in chosen):
        which = f"{chosen[0][0].name}@full has none" if len(chosen) == 1 else "none of these methods has any"
        raise InputError(f"width is the plug-ins', and {which}. Remove it.")


def require_used(tables: dict[str, dict[str, Any]], names: list[str]) -> None:
    for name in tables.keys() - set(names):
        raise InputError(
            f"[methods.{name}] is given, but {name} is not used. Remove it, or add --method {name}."
        )
