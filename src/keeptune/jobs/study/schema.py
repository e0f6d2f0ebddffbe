"""What a study's plan may hold. docs/study.md describes each key."""

from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from keeptune.jobs.study.scratch import SMALLEST_VOCABULARY
from keeptune.setup.settings import Stack, Tracker
from keeptune.train.loop import Decay


class Table(BaseModel):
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


class ModelPlan(Table):
    pretrained: str | None = None
    like: str | None = None  # that model's config and tokenizer, with fresh weights
    config: dict[str, Any] | None = None
    vocabulary: int = Field(1024, ge=SMALLEST_VOCABULARY)
    tokenizer_data: list[str] = []

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(given is not None for given in (self.pretrained, self.like, self.config)) != 1:
            raise ValueError("give exactly one of pretrained, like and config")
        if self.config is None and self.model_fields_set & {"vocabulary", "tokenizer_data"}:
            raise ValueError("vocabulary and tokenizer_data go with config; a named model has its tokenizer")
        return self


class DataPlan(Table):
    source: str | None = None
    stream_rows: int | None = Field(None, ge=1)
    use: Literal["both", "train", "probe"] = "both"
    columns: dict[str, str] = {}
    encoding: str | None = None
    group_by: str | None = None


class Portion(Table):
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


class Stop(Table):
    probe: str
    patience: int = Field(1, ge=1)
    every: int | None = Field(None, ge=1)  # steps between readings; by default an epoch
    below: float | None = None


class StagePlan(Table):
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


class Course(Table):
    """The part of a plan that variables may change, as it is for one arm."""

    stages: list[StagePlan] = Field(min_length=1)
    retained: str | None = None
    later: str | None = None


class StudyPlan(Table):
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
    # These make a Course, once an arm has filled in their variables.
    stages: list[dict[str, Any]]
    retained: str | None = None
    later: str | None = None

    @field_validator("grid", mode="before")
    @classmethod
    def _grids(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value
