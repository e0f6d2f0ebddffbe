"""What every job does around its work: guarding it, and claiming its folder."""

import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils import logging

from keeptune import hub
from keeptune.errors import KeeptuneError, RunError, first_line, full_disk
from keeptune.models.cpu_matmul import job_scope
from keeptune.runs.atomic import remove, write_text
from keeptune.runs.folder import R, RunFolder, read_record
from keeptune.runs.paths import Paths
from keeptune.runs.records import Manifest

_OUT_OF_MEMORY = "out of memory", "allocate memory", "bad_alloc"


@contextmanager
def guarded() -> Iterator[None]:
    """Quieten transformers, and turn a lack of memory or a failing disk into an error with advice."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # Its bars for loading and saving would flash by between ours. Those of downloads stay.
    hook = logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    try:
        with job_scope(), hub.pinning():
            yield
    except Exception as error:
        if full := full_disk(error):
            raise full from error
        if isinstance(error, KeeptuneError):
            raise
        text = str(error).lower()
        if isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
            raise RunError(
                "Out of memory. Lower --max-length or --batch-size, or, where the command has it, train an "
                "adapter with --lora 16. A language model's run can also lower micro_batch_tokens or set "
                "gradient_checkpointing = true in --config: these two leave the result as it is, so the run "
                "resumes from its last checkpoint."
            ) from error
        if isinstance(error, OSError | SafetensorError):
            raise RunError(
                f"A file cannot be read or written: {first_line(error)}. Fix that and run again."
            ) from error
        raise
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def open_run(
    folder: RunFolder,
    command: str,
    requested: dict[str, Any],
    settings: dict[str, Any],
    inputs: dict[str, str],
    paths: Paths,
) -> Iterator[Manifest]:
    """Begin a run in `folder`, or resume the one there, and hold the folder meanwhile.

    `requested` and the hashes in `inputs` tell this run from another, which is refused. `settings` has every
    choice that was made. None of the user's `paths` is stored whole.
    """
    manifest = Manifest(
        command=command,
        requested=requested,
        settings=settings,
        inputs=inputs,
        versions=versions(),
        revisions=hub.commits(),
    )
    manifest = paths.manifest_for(folder, manifest)
    with folder.claimed(manifest):
        yield manifest


def run_once(path: Path, kind: type[R], compute: Callable[[], R], checkpoints: Iterable[Path] = ()) -> R:
    """The record at `path`, computed and stored first if there is none. That removes its `checkpoints`."""
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_text(path, compute().model_dump_json())
        for checkpoint in checkpoints:
            remove(checkpoint)
    return read_record(path, kind)


def versions() -> dict[str, str]:
    packages = "keeptune", "torch", "transformers", "tokenizers", "peft", "accelerate"
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
