"""What of a model's folder may leave it, by `push` or by `export`."""

from fnmatch import fnmatchcase
from pathlib import Path

from keeptune import progress
from keeptune.models.extras import LICENCE_FILES, PROCESSOR_FILES
from keeptune.reporting.card import model_card
from keeptune.runs.checksums import CONTENTS_FILE, contents_of
from keeptune.runs.folder import RunFolder

CARD = "README.md"
# What a model consists of, where no keeptune.json lists it.
_MODEL_FILES = (
    "model*.safetensors",
    "adapter_model.safetensors",
    "*.safetensors.index.json",
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    *PROCESSOR_FILES,
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "k_adapter.*",
    CONTENTS_FILE,
)


def names_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def of_a_model(name: str) -> bool:
    """Other folders, such as a checkpoint's, hold other models."""
    name = name.removeprefix("backbone/")  # K-Adapter's
    return any(fnmatchcase(name, kind) and name.count("/") == kind.count("/") for kind in _MODEL_FILES)


def shared_files(folder: Path) -> list[str]:
    """They are chosen, not filtered out, so that a stray one, such as a trainer's log, stays at home."""
    known = {*contents_of(folder).files, CARD, *LICENCE_FILES}
    return [name for name in names_in(folder) if name in known or of_a_model(name)]


def renewed_card(folder: Path) -> str | None:
    """For a run of release 0.1, whose card has the user's paths and file names. None for any other."""
    run = RunFolder(folder.resolve().parent)
    if contents_of(folder).files or not run.finished or folder.resolve().name != run.model.name:
        return None
    progress.note("This run's model card can name your files, so a new one takes its place.")
    result = run.result()
    return model_card(result, [name for name, probe in result.probes.items() if not probe.builtin])
