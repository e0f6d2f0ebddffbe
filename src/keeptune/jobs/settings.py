"""The settings of each job, from arguments and a config file. An unknown key is an error."""

import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from keeptune.errors import InputError, first_line
from keeptune.jobs.validation import Config, S, Stack, validate

Tracker = Literal["tensorboard", "wandb", "mlflow"]

# These change how a run is carried out and not what it computes, so a run may go on with new values.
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


class DataSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_length: int | None = Field(None, ge=8)
    system: str | None = None
    columns: dict[str, str] = {}
    encoding: str | None = None
    prompt_separator: str = "\n"
    trust_remote_code: bool = False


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

    def identity(self) -> dict[str, Any]:
        """What tells this run from another. Defaults are left out, so that new settings can be added."""
        return self.model_dump(mode="json", exclude=FREE_TO_CHANGE, exclude_defaults=True)


class ComparisonSettings(CheckSettings):
    """What `check` takes beyond the measuring that it shares with other jobs."""

    lm_eval: list[str] = []
    lm_eval_limit: int | None = Field(None, ge=1)
    stress_steps: int | None = Field(None, ge=1)
    stress_batch_size: int | None = Field(None, ge=1)
    stress_lr: float | None = Field(None, gt=0)
    stress_lora: int | None = Field(None, ge=0)
    stress_seed: int | None = None

    @field_validator("lm_eval", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [name.strip() for name in value.split(",") if name.strip()]
            if not value:
                raise ValueError("it names no task; write it like arc_easy,my_task.yaml")
        entries = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in entries]

    @model_validator(mode="after")
    def _has_tasks_to_limit(self) -> Self:
        if self.lm_eval_limit and not self.lm_eval:
            raise ValueError("--lm-eval-limit needs tasks to limit; give them with --lm-eval")
        return self


class TuneSettings(CheckSettings):
    method: Stack = Field(["anchor"], min_length=1)
    methods: dict[str, dict[str, Any]] = {}  # each method's own settings, by its name
    lora: int | None = Field(None, ge=0)
    adapter: bool = False
    four_bit: bool = False
    steps: int | None = Field(None, ge=1)
    epochs: float | None = Field(None, gt=0)
    batch_size: int | None = Field(None, ge=1)
    lr: float | None = Field(None, gt=0)
    seed: int = 0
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
        if self.lora == 0 and (self.adapter or self.trainable_tokens):
            raise ValueError("--adapter, --4bit and trainable_tokens need LoRA, which --lora 0 turns off")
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


def build(kind: type[S], config: Config, arguments: Mapping[str, Any]) -> S:
    """Arguments that were given win over the config."""
    given = {key: value for key, value in arguments.items() if value is not None}
    values = read_config(config)
    if given.keys() & {"steps", "epochs"}:
        values = {key: value for key, value in values.items() if key not in ("steps", "epochs")}
    values |= given
    values |= {key: [values[key]] for key in ("method", "log") if isinstance(values.get(key), str)}
    return validate(kind, values, config, flags=frozenset(given))
