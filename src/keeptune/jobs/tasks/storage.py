"""Storing a task model. One file holds all that a task changes, and is replaced whole or not at all."""

from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from keeptune.errors import first_line
from keeptune.jobs.tasks.learning import Student
from keeptune.jobs.tasks.methods.hat import HATSettings
from keeptune.jobs.tasks.models.encoders import load_encoder
from keeptune.jobs.tasks.models.network import TaskModel
from keeptune.jobs.tasks.records import TasksFolder, TasksResult
from keeptune.jobs.tasks.settings import TaskSettings, make_method
from keeptune.models.modes import seeded
from keeptune.processes import on_first
from keeptune.runs.atomic import replacing
from keeptune.runs.checksums import record_contents, require_intact, tensors_checksum
from keeptune.runs.folder import damaged

_MEMORY = "memory/"


@on_first
def save_encoder(folder: TasksFolder, encoder: Any, tokenizer: Any) -> None:
    with replacing(folder.encoder) as partial:
        encoder.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        record_contents(partial)


@on_first
def save_student(folder: TasksFolder, student: Student, result: TasksResult) -> None:
    tensors = student.model.stored_weights() | {_MEMORY + name: one for name, one in student.memory.items()}
    with replacing(folder.weights) as partial:
        contents = {name: one.detach().cpu().contiguous() for name, one in tensors.items()}
        header = result.model_dump_json()
        save_file(contents, partial, {"tasks": header, "checksum": tensors_checksum(contents, header)})


def open_student(folder: TasksFolder, settings: TaskSettings) -> tuple[Student, Any, TasksResult]:
    """With its tokenizer and its description."""
    result = folder.tasks()
    require_intact(folder.encoder)
    encoder, tokenizer = load_encoder(str(folder.encoder))
    with seeded(0):  # the caller's random state stays as it was
        model = TaskModel(encoder, result.design)
        for task in result.tasks:
            model.add_task(task.labels)
    try:
        tensors: dict[str, Tensor] = load_file(folder.weights)
        with safe_open(folder.weights, "pt") as file:
            metadata = file.metadata()
        if "checksum" in metadata and metadata["checksum"] != tensors_checksum(tensors, metadata["tasks"]):
            raise SafetensorError("its checksum does not match")
        model.load_state_dict({name: tensors[name] for name in model.stored_weights()}, strict=False)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise damaged(folder.weights, first_line(error)) from error
    # With the masks off their settings did nothing, and may be ones that are now refused.
    unused = dict(HATSettings.model_validate({})) if result.settings.get("masks") is False else {}
    method, _ = make_method(result.method, {result.method.partition("@")[0]: result.settings | unused}, None)
    # A setting that is newer than the model takes its default.
    result = result.model_copy(update={"settings": method.settings.model_dump(mode="json")})
    student = Student(model.eval(), tokenizer, method, result.max_length, settings)
    student.names = [task.name for task in result.tasks]
    student.memory = {
        name.removeprefix(_MEMORY): one for name, one in tensors.items() if name.startswith(_MEMORY)
    }
    return student, tokenizer, result
