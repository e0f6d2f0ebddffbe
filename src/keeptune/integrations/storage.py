"""What keeptune stores for a trainer's run: a safetensors file in each checkpoint, and the run folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError
from rich.console import Console
from torch import Tensor

from keeptune import processes, progress
from keeptune.errors import InputError, first_line
from keeptune.reporting.privacy import where_quoted
from keeptune.reporting.run import render_page, summary
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Manifest, RunData, StepLog
from keeptune.setup.measurement import ModelOutputs
from keeptune.train.checkpoint import (
    as_tensor,
    method_states,
    read_tensors,
    restore_methods,
    under,
    write_tensors,
)
from keeptune.train.method import Method

FILE_NAME = "keeptune.safetensors"
_NOTES, _ADAPTER = "notes", "start"
# The report quotes the user's rows, and `push_to_hub` leaves out only the names that begin with _.
_DEFAULT_NAME = "_keeptune"


class Notes(BaseModel):
    """All but the tensors. The starting model's scores are here since a resumed trainer has lost it."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    identity: dict[str, str]  # what a resumed run must share with this one, by its name in a message
    probe_tokens: int
    # Release 0.1 scored trained rows and cut documents into windows. A resumed run keeps its first probes.
    deep: bool = False
    before: ModelOutputs
    log: list[StepLog]


@dataclass(frozen=True)
class Saved:
    checkpoint: Path
    notes: Notes
    tensors: dict[str, Tensor]

    @property
    def starting_adapter(self) -> dict[str, Tensor]:
        return under(f"{_ADAPTER}/", self.tensors)

    def require_same_run(self, identity: dict[str, str]) -> None:
        if changed := [name for name, value in identity.items() if self.notes.identity.get(name) != value]:
            raise InputError(
                f"{self.checkpoint} is of a run that differs from this one in its {' and '.join(changed)}. "
                "Set up the trainer and keeptune as they were then, on the original model and not the "
                "checkpoint's, or train from the start."
            )

    def restore(self, methods: Sequence[Method]) -> None:
        restore_methods(methods, self.tensors)


def save_state(checkpoint: Path, notes: Notes, methods: Sequence[Method], adapter: dict[str, Tensor]) -> None:
    tensors = {f"{_ADAPTER}/{name}": weight for name, weight in adapter.items()}
    tensors |= method_states(methods) | {_NOTES: as_tensor(notes.model_dump_json().encode())}
    write_tensors(checkpoint / FILE_NAME, tensors)


def load_state(checkpoint: Path) -> Saved:
    path = checkpoint / FILE_NAME
    if not path.is_file():
        raise InputError(
            f"There is no {path}, so keeptune cannot tell how the run began. Resume from a checkpoint that "
            "was saved with keeptune attached and lies in the trainer's output_dir, or train from the start."
        )
    cure = "Resume from an earlier checkpoint."
    tensors, _ = read_tensors(path, cure, needs_checksum=False)  # release 0.1 wrote none
    try:
        return Saved(checkpoint, Notes.model_validate_json(tensors.pop(_NOTES).numpy().tobytes()), tensors)
    except (ValidationError, KeyError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). {cure}") from error


def choose_folder(out: str | os.PathLike[str] | None, output_dir: str) -> RunFolder:
    if out is None:
        return _first_free(Path(output_dir).absolute() / _DEFAULT_NAME)
    folder = RunFolder(Path(out).expanduser().absolute())
    if Path(output_dir).resolve().is_relative_to(folder.path.resolve()):
        raise InputError(
            f"The trainer writes its own files to {output_dir}, so out cannot be {folder.path}. "
            "Give a folder beside or inside output_dir, or leave out unset."
        )
    folder.require_ours_or_empty()
    if folder.used:
        raise InputError(f"{folder.path} holds an earlier run, which is never overwritten. Choose a new out.")
    return folder


def reserve(folder: RunFolder, manifest: Manifest) -> None:
    """Show that the folder can be written. No lock is kept: a callback is not told of a failed run."""
    with folder.claimed(manifest):
        pass


@processes.on_first
def publish(folder: RunFolder, manifest: Manifest, run_data: RunData, text: bool) -> RunFolder:
    """Write the run, and print its summary. Return the folder that it went to."""
    page = render_page(run_data, text=text)
    while True:
        free = _first_free(folder.path)
        with free.claimed(manifest):
            if not free.finished:
                free.finish(run_data, page)
                break
    if free.path != folder.path:
        progress.warn(f"Another run has filled {folder.path} meanwhile, so this one went to {free.path}.")
    console = Console(highlight=False)
    console.print()
    console.print(summary(run_data.result))
    console.print(progress.literal(f"Report   {free.report}"), soft_wrap=True)
    console.print(progress.literal(f"Private  {where_quoted(free)}"), soft_wrap=True)
    return free


def _first_free(path: Path) -> RunFolder:
    names = (f"{path.name}-{number}" if number > 1 else path.name for number in count(1))
    folder = next(one for one in map(RunFolder, map(path.with_name, names)) if not one.used)
    folder.require_ours_or_empty()
    return folder
