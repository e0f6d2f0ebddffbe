"""Readers and methods name the flags of `tune` as their cures. A study has keys of its plan for those."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from keeptune import progress
from keeptune.errors import KeeptuneError

_REWORDINGS = {
    r"Lower --max-length, or train an adapter .*": "Lower micro_batch_tokens in the plan, and the stage goes "
    "on from its last checkpoint. Or lower max_length, or give the stage lora = 16.",
    r"If you trust it, add --trust-remote-code": "A study runs none, so give another model",
    r"--scorer DIR": "methods.train-attention.scorer",
    r"--column '([^=']+)=([^']*)'": r'columns.\1 = "\2"',
    r"--column ([^=\s]+)=([\w-]+)": r'columns.\1 = "\2"',
    r"--encoding '?([^'\n]*=NAME)'?": r"encoding = '\1' at the top of the plan",
    r"--(lora|max-length) (\d+)": r"--\1 = \2",
    r"--max-length": "max_length",
    r"--group-by": "group_by",
    r"--(lora|lr|method|encoding)\b": r"\1",
    r"--column\b": "columns",
}


def reworded(message: str) -> str:
    for flag, key in _REWORDINGS.items():
        message = re.sub(flag, key, message)
    return message


class PlanWarnings(progress.Warnings):
    def add(self, message: str) -> None:
        if (message := reworded(message)) not in self:
            super().add(message)


@contextmanager
def in_plan_terms() -> Iterator[None]:
    try:
        yield
    except KeeptuneError as error:
        error.args = (reworded(str(error)),)
        raise
