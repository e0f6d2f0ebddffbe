"""What keeptune keeps in each of a trainer's checkpoints: one safetensors file, with nothing pickled."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from keeptune.errors import InputError, first_line
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import tensors_checksum
from keeptune.runs.folder import require_known_format
from keeptune.runs.records import FORMAT, StepLog
from keeptune.setup.measurement import Reading
from keeptune.train.method import Method

FILE_NAME = "keeptune.safetensors"
_NOTES, _ADAPTER = "notes", "start"


class Notes(BaseModel):
    """All but the tensors. The starting model's scores are here since a resumed trainer has lost it."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    identity: dict[str, str]  # what a resumed run must share with this one, by its name in a message
    probe_tokens: int
    # Release 0.1 kept trained rows and read windows, and a run ends with the probes that it began with.
    deep: bool = False
    before: Reading
    log: list[StepLog]


@dataclass(frozen=True)
class Saved:
    checkpoint: Path
    notes: Notes
    tensors: dict[str, Tensor]

    @property
    def starting_adapter(self) -> dict[str, Tensor]:
        return self._under(f"{_ADAPTER}/")

    def require_same_run(self, identity: dict[str, str]) -> None:
        if changed := [name for name, value in identity.items() if self.notes.identity.get(name) != value]:
            raise InputError(
                f"{self.checkpoint} is of a run that differs from this one in its {' and '.join(changed)}. "
                "Set up the trainer and keeptune as they were then, on the original model and not the "
                "checkpoint's, or train from the start."
            )

    def restore(self, methods: Sequence[Method]) -> None:
        for method in methods:
            method.load_state(self._under(f"method/{method.name}/"))

    def _under(self, prefix: str) -> dict[str, Tensor]:
        names = (name for name in self.tensors if name.startswith(prefix))
        return {name.removeprefix(prefix): self.tensors[name].clone() for name in names}


def save(checkpoint: Path, notes: Notes, methods: Sequence[Method], adapter: dict[str, Tensor]) -> None:
    tensors = {f"{_ADAPTER}/{name}": weight for name, weight in adapter.items()}
    for method in methods:
        tensors |= {f"method/{method.name}/{key}": value for key, value in method.state().items()}
    # The notes would overflow the file's header.
    tensors[_NOTES] = torch.frombuffer(bytearray(notes.model_dump_json().encode()), dtype=torch.uint8)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(checkpoint / FILE_NAME) as partial:
        save_file(tensors, partial, {"format": str(FORMAT), "checksum": tensors_checksum(tensors)})


def load(checkpoint: Path) -> Saved:
    path = checkpoint / FILE_NAME
    if not path.is_file():
        raise InputError(
            f"There is no {path}, so keeptune cannot tell how the run began. Resume from a checkpoint that "
            "was saved with keeptune attached and lies in the trainer's output_dir, or train from the start."
        )
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("format", "")
            require_known_format(path, int(version) if version.isdigit() else None)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
        if "checksum" in metadata and metadata["checksum"] != tensors_checksum(tensors):
            raise SafetensorError("its checksum does not match")
        return Saved(checkpoint, Notes.model_validate_json(tensors.pop(_NOTES).numpy().tobytes()), tensors)
    except (SafetensorError, ValidationError, KeyError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}). Resume from an earlier checkpoint."
        ) from error
