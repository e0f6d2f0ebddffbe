"""`keeptune push`: a model and its card, in one commit to the hub. The rest of a run can quote its data."""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from keeptune import hub, progress
from keeptune.errors import InputError, KeeptuneError, first_line
from keeptune.jobs.push.records import Upload
from keeptune.models.files import LOCAL, read_json
from keeptune.reporting.card import model_card
from keeptune.reporting.privacy import model_name
from keeptune.runs.checksums import CONTENTS_FILE, contents_of, require_intact
from keeptune.runs.folder import RunFolder, damaged

_CARD, _ADAPTER = "README.md", "adapter_config.json"
# What a model consists of, where no keeptune.json lists it.
_MODEL_FILES = (
    "model*.safetensors",
    "adapter_model.safetensors",
    "*.safetensors.index.json",
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "*processor_config.json",
    "tokenizer.json",
    "tokenizer.model",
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


def push(run: str | os.PathLike[str], repo: str, *, public: bool = False) -> Upload:
    """Upload the model of a run, or a model's folder, to `repo`. Raises InputError or RunError.

    A repository that exists is never made public or private: it must already be as `public` says.
    """
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(
            f"{repo} cannot name a repository ({first_line(error)}). Give OWNER/NAME."
        ) from error
    folder = _model_folder(run)
    contents = _contents(folder)
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
        repo = url.repo_id  # with its owner, if that was left out
        existing = api.model_info(repo)
        _require_visibility(repo, bool(existing.private), public)
        # An adapter's config or a shard that an earlier model left would be loaded in place of this one.
        held = [file.rfilename for file in existing.siblings or []]
        stale = sorted(name for name in held if _of_a_model(name) and name not in contents)
        progress.note(f"Uploading {len(contents)} files to {repo}.")
        additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
        commit = api.create_commit(
            repo, [*map(CommitOperationDelete, stale), *additions], commit_message="Upload with keeptune"
        )
    except KeeptuneError:
        raise
    except Exception as error:  # the hub client and its HTTP library share no base class
        raise hub.failure(f"Cannot push to {repo}:", error, writing=True) from error
    return Upload(
        repo=repo,
        url=str(url),
        commit=commit.oid,
        private=not public,
        files=sorted(contents),
        left_out=[name for name in _names_in(folder) if name not in contents],
        removed=stale,
    )


def _model_folder(given: str | os.PathLike[str]) -> Path:
    run = RunFolder(given)
    if run.started:
        run.result()
        if not run.model.is_dir():
            raise InputError(
                f"The run folder {given} holds no model. Give the folder of a `keeptune tune` run."
            )
        require_intact(run.model, ".safetensors")  # a template or a setting is the user's to correct
        return run.model
    if not any(
        (run.path / name).is_file() for name in ("config.json", _ADAPTER, "k_adapter.json", CONTENTS_FILE)
    ):
        raise InputError(f"{given} is not the folder of a run or a model. Give the --out folder of a run.")
    return run.path


def _contents(folder: Path) -> dict[str, Path | bytes]:
    """By name in the repository. Files are chosen, not filtered out, so that a stray one stays at home."""
    present, saved = _names_in(folder), contents_of(folder).files
    for name in saved.keys() - present:
        raise damaged(folder / name, "it is missing")
    names = [name for name in present if name in saved or name == _CARD or _of_a_model(name)]
    if not any(name.endswith((".safetensors", ".gguf")) for name in names):
        raise InputError(f"{folder} has no weights in safetensors form. Save the model with save_pretrained.")
    contents: dict[str, Path | bytes] = {name: folder / name for name in names}
    if saved:
        return contents
    # Release 0.1 and other tools wrote the user's paths and file names into these two.
    if (run := RunFolder(folder.resolve().parent)).finished and folder.resolve().name == run.model.name:
        result = run.result()
        own = [name for name, probe in result.probes.items() if not probe.builtin]
        contents[_CARD] = model_card(result, own).encode()
        progress.note("This run's model card can name your files, so a new one is uploaded in its place.")
    if _ADAPTER in contents:
        config = read_json(folder / _ADAPTER)
        if (base := config.get("base_model_name_or_path")) and model_name(base) != base:
            config["base_model_name_or_path"] = LOCAL + model_name(base)
            contents[_ADAPTER] = json.dumps(config, indent=2).encode()
    return contents


def _names_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _of_a_model(name: str) -> bool:
    """Other folders, such as a checkpoint's, hold other models."""
    name = name.removeprefix("backbone/")  # K-Adapter's
    return any(fnmatchcase(name, kind) and name.count("/") == kind.count("/") for kind in _MODEL_FILES)


def _require_visibility(repo: str, private: bool, public: bool) -> None:
    if not private and not public:
        raise InputError(
            f"{repo} exists and is public, so nothing was uploaded. A model can recite its training data: "
            "add --public if anyone may have it, or choose another name."
        )
    if private and public:
        raise InputError(
            f"{repo} exists and is private, so nothing was uploaded: making it public would show its earlier "
            "commits too. Do that in its settings on the hub, or choose another name."
        )
