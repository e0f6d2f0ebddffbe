"""The settings that jobs share, and reading settings from arguments and a config file."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import tomli_w
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from keeptune.errors import InputError, first_line

Tracker = Literal["tensorboard", "wandb", "mlflow"]

# These change how a run is carried out and not what it computes, so a run may resume with new values.
FREE_TO_CHANGE = {
    "checkpoint_every",
    "micro_batch_tokens",
    "gradient_checkpointing",
    "trust_remote_code",
    "device",
    "fsdp",
    "log",
    "keep_rows",
}

# What `tune` takes from its config besides settings: the arguments that name its inputs and its folder.
JOB_KEYS = (
    *("model", "data", "out", "eval_learn", "eval_keep", "prompts"),
    *("earlier_data", "anchor_data", "scorer", "tokenizer"),
)
# Names from other trainers that are too unlike ours for a spelling check to find.
_OUR_NAMES = {
    "learning_rate": "lr",
    "lora_r": "lora",
    "lora_rank": "lora",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "load_in_4bit": "four_bit",
    "output_dir": "out",
    "model_name_or_path": "model",
    "base_model": "model",
}

Config = str | os.PathLike[str] | Mapping[str, Any] | None
S = TypeVar("S", bound=BaseModel)


class ConfigFile(dict[str, Any]):
    """A config that has been read, and what messages call it."""

    def __init__(self, values: Mapping[str, Any], name: str | os.PathLike[str]) -> None:
        super().__init__(values)
        self.name = os.fspath(name)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _split_commas(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _split_stack(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return [part for name in names for part in name.split("+")]
    return value


Stack = Annotated[list[str], BeforeValidator(_split_stack)]  # "a+b" is ["a", "b"]


class DataSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_length: int | None = Field(None, ge=8)
    system: str | None = None
    columns: dict[str, str] = {}
    encoding: str | None = None
    prompt_separator: str = "\n"
    trust_remote_code: bool = False

    def identity(self) -> dict[str, Any]:
        """What tells this run from another. Defaults are left out, so that new settings can be added."""
        return self.model_dump(mode="json", exclude=FREE_TO_CHANGE, exclude_defaults=True)


class CheckSettings(DataSettings):
    probe_tokens: int | None = Field(None, ge=0)
    budget: float | None = None
    strict: bool = False
    text: bool = True
    behaviour: bool = True  # score a chat model's answers to the built-in prompts
    answer_tokens: int | None = Field(None, ge=1)  # the most in an answer to one of --prompts
    device: Literal["cpu", "cuda", "mps"] | None = None
    precision: Literal["fp32", "bf16"] | None = None
    micro_batch_tokens: int | None = Field(None, ge=1)

    @field_validator("budget", mode="before")
    @classmethod
    def _share(cls, value: Any) -> float | None:
        if value is None:
            return None
        text = str(value).strip()
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            raise ValueError("write it like 2%") from None
        if not number >= 0:
            raise ValueError("it cannot be negative; write it like 2%")
        if text.endswith("%"):
            return number / 100
        # In Python a float is a share. On the command line, 0.5 is as likely to mean 0.5%.
        if number >= 1 or (number and isinstance(value, str)):
            raise ValueError(f"it could mean {number:g}% or {100 * number:g}%; write the % sign")
        return number

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if self.strict and self.budget is None:
            raise ValueError("--strict needs a --budget to be strict about")
        if self.budget is not None and self.probe_tokens == 0:
            raise ValueError("--budget needs measuring, which --probe-tokens 0 turns off")
        return self


class TuneSettings(CheckSettings):
    method: Stack = Field(["anchor"], min_length=1)
    methods: dict[str, dict[str, Any]] = {}  # each method's own settings, by its name
    lora: int | None = Field(None, ge=0)
    lora_alpha: float | None = Field(None, gt=0)
    lora_dropout: float | None = Field(None, ge=0, lt=1)
    lora_target_modules: Annotated[list[str] | None, BeforeValidator(_split_commas)] = Field(
        None, min_length=1
    )
    adapter: bool = False
    four_bit: bool = False
    steps: int | None = Field(None, ge=1)
    epochs: float | None = Field(None, gt=0)
    batch_size: int | None = Field(None, ge=1)
    window: int | None = Field(None, ge=8)  # of a document, where other rows may be longer
    lr: float | None = Field(None, gt=0)
    lr_scheduler: Literal["linear", "cosine", "constant"] = "linear"
    early_stopping: bool | None = None
    beta: float | None = Field(None, gt=0)  # this and the next two are for preference pairs
    sft_weight: float = Field(0.0, ge=0)
    chosen_only: bool = False
    seed: int = 0
    chat_template: Annotated[str | None, BeforeValidator(_path_as_text)] = None  # a file
    group_by: str | None = None
    checkpoint_every: int | None = Field(None, ge=1)
    warmup: float = Field(0.05, ge=0, le=1)
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: float = Field(1.0, ge=0)
    gradient_checkpointing: bool | None = None
    fsdp: bool = False
    log: list[Tracker] = []
    keep_rows: bool = False  # in the run folder, and not only in the user's cache
    trainable_tokens: list[str] = []
    export_dtype: Literal["float32", "bfloat16", "float16"] | None = None

    @property
    def needs_lora(self) -> bool:
        shaped = self.lora_alpha or self.lora_dropout is not None or self.lora_target_modules
        return bool(self.adapter or self.trainable_tokens or shaped)

    @model_validator(mode="before")
    @classmethod
    def _qlora_keeps_its_adapter(cls, values: Any) -> Any:
        """Merged into four bits, much of the update would be rounded away."""
        if values.get("four_bit") and values.get("adapter") is False:
            raise ValueError("--4bit saves an adapter, never a merged model; remove adapter = false")
        return values | {"adapter": True} if values.get("four_bit") else values

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give --steps or --epochs, not both")
        if self.lora == 0 and self.needs_lora:
            raise ValueError(
                "--adapter, --4bit, the --lora-* flags and trainable_tokens need LoRA, which --lora 0 turns "
                "off; give --lora 16"
            )
        if self.keep_rows and not self.text:
            raise ValueError(
                "--keep-rows stores your text, and --no-text forbids that; leave out one of the two"
            )
        if self.adapter and self.export_dtype:
            raise ValueError("export_dtype is for a merged model; remove it, or --adapter")
        for name in self.methods.keys() - set(self.method):
            flag = {"anchor": "--anchor-data or ", "train-attention": "--scorer or "}.get(name, "")
            given = f"{flag}[methods.{name}]"
            raise ValueError(f"{given} is given, but this run does not use {name}; add --method {name}")
        return self


def with_anchor_data(
    tables: Mapping[str, dict[str, Any]], methods: Collection[str], path: str | os.PathLike[str]
) -> dict[str, dict[str, Any]]:
    """`durable` holds the anchor, so it takes the flag too. With neither, the anchor's table is refused."""
    names = [name for name in ("anchor", "durable") if name in methods] or ["anchor"]
    return {**tables, **{name: tables.get(name, {}) | {"data": os.fspath(path)} for name in names}}


def read_config(config: Config) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    try:
        return tomllib.loads(Path(config).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config {config}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{config} is not valid TOML in UTF-8: {first_line(error)}.") from error


def to_toml(values: Mapping[str, Any]) -> str:
    """TOML has no null, so what is None is left out."""

    def given(table: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: given(one) if isinstance(one, dict) else one for key, one in table.items() if one is not None
        }

    return tomli_w.dumps(given(values))


def build(kind: type[S], config: Config, arguments: Mapping[str, Any], name: str | None = None) -> S:
    """Of a function's `arguments`, those that are settings and were given. They override the config.

    `name` is what messages call a config that has been read already.
    """
    given = {key: value for key, value in arguments.items() if value is not None and key in kind.model_fields}
    values = read_config(config)
    if given.keys() & {"steps", "epochs"}:
        values = {key: value for key, value in values.items() if key not in ("steps", "epochs")}
    values |= given
    values |= {key: [values[key]] for key in ("method", "log") if isinstance(values.get(key), str)}
    return validate(kind, values, name or config, flags=frozenset(given))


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
    origin = (
        os.fspath(config) if isinstance(config, str | os.PathLike) else getattr(config, "name", "the config")
    )
    key = (table + "".join(_key_part(part) for part in place).lstrip(".")).rstrip(".")
    if not key:
        raise InputError(f"{message[0].upper()}{message[1:]}.")
    if problem["type"] == "extra_forbidden":
        known = _keys(kind, place[:-1])
        if issubclass(kind, DataSettings) and key in JOB_KEYS:
            raise InputError(f"Only `keeptune tune` reads {key} from {origin}. Give it as an argument here.")
        known += JOB_KEYS * (kind is TuneSettings)
        close = get_close_matches(_OUR_NAMES.get(key, str(place[-1])), known, 1)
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


def _key_part(part: int | str) -> str:
    """People count the entries of a list from 1."""
    return f"[{part + 1}]" if isinstance(part, int) else f".{part}"


def _keys(kind: type[BaseModel], place: Sequence[int | str]) -> list[str]:
    for part in place:
        if field := kind.model_fields.get(str(part)):
            inside = (field.annotation, *get_args(field.annotation))
            kind = next((one for one in inside if isinstance(one, type) and issubclass(one, BaseModel)), kind)
    return [field.alias or name for name, field in kind.model_fields.items()]
