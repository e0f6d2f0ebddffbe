"""`keeptune push`: a model and its card, in one commit to the hub. The rest of a run can quote its data."""

import json
import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from keeptune import hub, progress
from keeptune.errors import InputError, KeeptuneError, first_line
from keeptune.jobs.push.records import Upload
from keeptune.models.files import LOCAL, read_json
from keeptune.reporting.privacy import model_name
from keeptune.runs.checksums import CONTENTS_FILE, contents_of, require_intact
from keeptune.runs.folder import RunFolder, damaged
from keeptune.setup.sharing import CARD, names_in, of_a_model, renewed_card, shared_files

_ADAPTER = "adapter_config.json"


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
        stale = sorted(name for name in held if of_a_model(name) and name not in contents)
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
        left_out=[name for name in names_in(folder) if name not in contents],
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
    """By name in the repository."""
    names, saved = shared_files(folder), contents_of(folder).files
    for name in saved.keys() - names:
        raise damaged(folder / name, "it is missing")
    if not any(name.endswith((".safetensors", ".gguf")) for name in names):
        raise InputError(f"{folder} has no weights in safetensors form. Save the model with save_pretrained.")
    contents: dict[str, Path | bytes] = {name: folder / name for name in names}
    if card := renewed_card(folder):
        contents[CARD] = card.encode()
    if _ADAPTER in contents and not saved:  # release 0.1 and other tools wrote the user's path into it
        config = read_json(folder / _ADAPTER)
        if (base := config.get("base_model_name_or_path")) and model_name(base) != base:
            config["base_model_name_or_path"] = LOCAL + model_name(base)
            contents[_ADAPTER] = json.dumps(config, indent=2).encode()
    return contents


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
