"""The Hugging Face hub: which commit a model's name stands for, its files, and why a request failed.

A model is named OWNER/NAME or OWNER/NAME@REVISION. A job resolves each name once, so that all its files come
from one commit, even if the branch moves meanwhile.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx  # the HTTP library differs between its releases

from keeptune import progress
from keeptune.errors import InputError, KeeptuneError, RunError, first_line

_WITH_REVISION = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)@(\S+)")
_CONFIGS = "config.json", "adapter_config.json", "k_adapter.json"
# If the hub fails to serve one of these, transformers goes on without it: with no chat template, for example.
_OPTIONAL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str
    config: str  # the file that says what kind of model it is
    failure: Exception | None = None  # the hub's, which left only the cached files


_resolved: ContextVar[dict[str, Snapshot]] = ContextVar("resolved")


@contextmanager
def pinning() -> Iterator[None]:
    """Meanwhile each name keeps its commit. A job inside another, such as a sweep's arm, shares them."""
    token = _resolved.set(_resolved.get({}))
    try:
        yield
    finally:
        _resolved.reset(token)


def commits() -> dict[str, str]:
    """Of the models that this job has opened so far, by name."""
    return {name: one.commit for name, one in _resolved.get({}).items()}


def split(name: str) -> tuple[str, str | None]:
    """The repository, and the revision if one is named."""
    match = _WITH_REVISION.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def snapshot(name: str) -> Snapshot:
    known = _resolved.get({})
    if name not in known:
        known[name] = _resolve(name)
    return known[name]


def _resolve(name: str) -> Snapshot:
    repository, revision = split(name)
    cached = None
    try:
        cached = next(filter(None, (_cached(repository, revision, file) for file in _CONFIGS)), None)
        for config in _CONFIGS:
            url = huggingface_hub.hf_hub_url(repository, config, revision=revision)
            try:
                commit = huggingface_hub.get_hf_file_metadata(url, retry_on_errors=not cached).commit_hash
            except errors.HfHubHTTPError as error:
                if _is_missing_file(error) and not (cached and cached.name == config):
                    continue
                raise
            for file in _OPTIONAL_FILES:
                _download(repository, commit, file)
            # The config comes last: it marks the model as cached. It also records the branch's commit.
            path = huggingface_hub.hf_hub_download(repository, config, revision=revision)
            return Snapshot(repository, Path(path).parent.name, config)
    except Exception as error:  # the hub client and its HTTP library share no base class
        if not cached:
            raise failure(f"No model at {name}: it is not a folder, and", error) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            progress.warn(f"Using the cached copy of {name}, since {_explain(error)[0]}.")
        return Snapshot(repository, cached.parent.name, cached.name, error)
    raise InputError(f"No model at {name}: that repository on the hub has no config.json. Check the name.")


def find(name: str, file: str) -> Path | None:
    """A file, downloaded if need be. None if the model has none, or the hub failed and none is cached."""
    model = snapshot(name)
    if model.failure:
        return _cached(model.repository, model.commit, file)
    try:
        return _download(model.repository, model.commit, file)
    except Exception as error:
        raise failure(f"Cannot download {file} of {name}:", error) from error


def require_served(name: str, what: str) -> None:
    """Before saying that a model lacks something: it may only be missing from the cache."""
    if (model := _resolved.get({}).get(name)) and model.failure:
        raise failure(f"The cache lacks the {what} of {name}, and", model.failure)


def require_any(name: str, files: Sequence[str], what: str) -> None:
    """Raise if the hub failed, none of these files is cached, and the model may yet have some."""
    model = snapshot(name)
    known = [
        huggingface_hub.try_to_load_from_cache(model.repository, one, revision=model.commit) for one in files
    ]
    if None in known and not any(isinstance(one, str) for one in known):
        require_served(name, what)


def download_all(name: str) -> Path:
    """The folder in the cache that has the model's files, pickles apart."""
    model = snapshot(name)
    if not model.failure:
        try:
            huggingface_hub.snapshot_download(
                model.repository, revision=model.commit, ignore_patterns=["*.bin", "*.pt"]
            )
        except Exception as error:
            raise failure(f"Cannot download {name}:", error) from error
    config = _cached(model.repository, model.commit, model.config)
    assert config
    return config.parent


def require_data_set(repository: str, opening: str) -> None:
    """After `datasets` failed. It drops the hub's answer, so the hub is asked again."""
    try:
        # Any file will do but the card, which a gated data set shows to all.
        url = huggingface_hub.hf_hub_url(repository, "dataset_infos.json", repo_type="dataset")
        huggingface_hub.get_hf_file_metadata(url)
    except errors.OfflineModeIsEnabled:
        return
    except httpx.HTTPError as error:
        if not _is_missing_file(error):
            raise failure(opening, error) from error


def _cached(repository: str, revision: str | None, file: str) -> Path | None:
    found = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _download(repository: str, commit: str | None, file: str) -> Path | None:
    # The cache also remembers which files a commit does not have.
    if huggingface_hub.try_to_load_from_cache(repository, file, revision=commit) is not None:
        return _cached(repository, commit, file)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=commit))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        if _is_missing_file(_request_error(error)):
            return None
        raise


def _is_missing_file(error: BaseException | None) -> bool:
    """A mirror may answer with a bare 404, where the hub says what is missing."""
    whole = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    return (
        isinstance(error, errors.HfHubHTTPError)
        and error.response.status_code == 404
        and not isinstance(error, whole)
    )


def _request_error(error: BaseException | None) -> BaseException | None:
    """The failed request behind an error, if there is one. Libraries wrap it in words of their own."""
    while error and not isinstance(error, httpx.HTTPError | errors.OfflineModeIsEnabled):
        error = error.__cause__ or error.__context__
    return error


def failure(opening: str, error: Exception, writing: bool = False) -> KeeptuneError:
    """The error to raise: `opening` goes on with the cause and its cure."""
    cause, cure, kind = _explain(error, writing)
    return kind(f"{opening} {cause}. {cure}.")


def _explain(error: Exception, writing: bool = False) -> tuple[str, str, type[KeeptuneError]]:
    request = _request_error(error)
    log_in = f"log in with `hf auth login` or HF_TOKEN{', with a token that may write' if writing else ''}"
    if isinstance(error, errors.HFValidationError):
        return "it is no hub id", "Give a folder, OWNER/NAME or OWNER/NAME@REVISION", InputError
    if request is None:
        return f"the hub's client failed ({first_line(error)})", "Fix that and run again", InputError
    if isinstance(request, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE forbids asking the hub", "Unset it", InputError
    if not isinstance(request, errors.HfHubHTTPError | httpx.HTTPStatusError):
        cure = "Check the connection" if writing else "Check the name and the connection"
        return f"the hub cannot be reached ({first_line(request)})", cure, RunError if writing else InputError

    status, headers = request.response.status_code, request.response.headers
    said = getattr(request, "server_message", None)
    quoted = f"{status}: {' '.join(said.split())[:200].rstrip('.')}" if said else status
    has_token = "authorization" in request.response.request.headers
    if status == 429:
        wait = (
            f"{seconds} seconds" if (seconds := headers.get("Retry-After", "")).isdigit() else "a few minutes"
        )
        cure = f"Run again in {wait}" + ("" if has_token else f", or for a higher limit {log_in}")
        return f"the hub's rate limit is reached ({status})", cure, RunError
    if status >= 500:
        return f"the hub has a server error ({status})", "Run again later", RunError

    if isinstance(request, errors.RevisionNotFoundError):
        cause, cure = f"the hub has no such revision ({status})", "After @, give a branch, a tag or a commit"
    elif isinstance(request, errors.GatedRepoError):
        lacking = "your account has no access" if status == 403 else "needs a login"
        cause = f"it is gated, and {lacking} ({status})"
        cure = f"Ask for access on its page on the hub, and {log_in}"
    elif status == 401 and has_token:
        cause, cure = f"the hub does not accept your token ({quoted})", f"Make a new one, and {log_in}"
    elif status == 401 and writing:
        cause, cure = f"you are not logged in to the hub ({status})", f"First {log_in}"
    elif status in (401, 404):  # to someone who is not logged in, the hub does not tell the two apart
        cause = f"the hub has no such repository, or it is private ({status})"
        cure = f"Check the spelling; for a private one, {log_in}"
    elif status == 403:
        cause = f"the hub denies permission ({quoted})"
        cure = f"Check that your token may {'write to' if writing else 'read'} this repository"
    else:
        cause, cure = f"the hub refuses the request ({quoted})", "Fix that and run again"
    return cause, cure, InputError
