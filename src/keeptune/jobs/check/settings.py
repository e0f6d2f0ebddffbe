"""The settings of `check`."""

import os
import re
from typing import Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator
from urllib3.util import parse_url

from keeptune.runs.paths import short_name
from keeptune.setup.settings import CheckSettings


class ComparisonSettings(CheckSettings):
    """What `check` takes beyond the measuring that it shares with other jobs."""

    four_bit: bool = False
    lm_eval: list[str] = []
    lm_eval_limit: int | None = Field(None, ge=1)
    served: str | None = None
    served_model: str | None = None
    served_timeout: float = Field(300, gt=0)  # seconds for one answer, with its wait in the queue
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

    @field_serializer("served_model")
    def _without_folders(self, name: str | None) -> str | None:
        """vLLM and llama.cpp name a model by its path."""
        return name and short_name(name)

    @model_validator(mode="after")
    def _has_tasks_to_limit(self) -> Self:
        if self.lm_eval_limit and not self.lm_eval:
            raise ValueError("--lm-eval-limit needs tasks to limit; give them with --lm-eval")
        return self

    @model_validator(mode="after")
    def _has_a_server(self) -> Self:
        """The messages do not quote the address, which may hold a key."""
        if self.served is None:
            if self.model_fields_set & {"served_model", "served_timeout"}:
                raise ValueError(
                    "--served-model and served_timeout need a server; give its URL with --served"
                )
        elif re.search("[@?#]", self.served):
            raise ValueError(
                "--served is stored, so it takes no password or query; put a key in KEEPTUNE_API_KEY"
            )
        elif not _is_url(self.served):
            raise ValueError("--served takes a URL, such as http://localhost:11434")
        return self


def _is_url(text: str) -> bool:
    try:
        url = parse_url(text)
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.host)
