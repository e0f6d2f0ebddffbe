"""Where a tuned model came from: its run, that run's system prompt, and the model that it started from."""

from pathlib import Path

from keeptune import hub
from keeptune.errors import InputError
from keeptune.models import files
from keeptune.models.source import ModelSource
from keeptune.reporting.privacy import base_name, is_hub_id
from keeptune.runs.folder import RunFolder, hashed, read_record
from keeptune.runs.history import HISTORY_FILE, StoredHistory, with_cached_rows


def run_of(source: ModelSource) -> RunFolder | None:
    """Whether the model was named as RUN or as RUN/model."""
    run = RunFolder(Path(source.address).parent)
    return run if run.finished and run.model == Path(source.address) and run.result().export else None


def trained_system(run: RunFolder) -> str | None:
    system = run.manifest().settings.get("system")
    if not system or system != hashed(system):
        return system
    # Under --no-text the folder has only a hash of it, and the user's cache has the words.
    stage = read_record(run.path / HISTORY_FILE, StoredHistory).lessons[-1]
    cached = with_cached_rows(stage).reading["system"]
    if cached == system or hashed(cached) != system:
        raise InputError(
            f"{run.path} was trained with a system prompt, which --no-text left out of the folder. "
            "Give it with --system."
        )
    return cached


def starting_model(tuned: ModelSource, run: RunFolder | None) -> ModelSource:
    if tuned.adapter and tuned.base:
        return tuned.base
    cure = "Name it with --base-model MODEL."
    if run is None:
        raise InputError(f"{tuned.name} is not a run's folder, so its starting model is not known. {cure}")
    manifest, name = run.manifest(), run.result().base
    trust, four_bit = tuned.trust_remote_code, bool(manifest.settings.get("four_bit"))
    if commit := manifest.revisions.get(name):
        return ModelSource(f"{hub.split(name)[0]}@{commit}", trust, four_bit=four_bit)

    # A local model is stored by its short name, which must not be taken for a hub id.
    digest = manifest.inputs["model"]
    on_hub = "/" in name and is_hub_id(name) and base_name(name) != run.model.name
    if not (place := name if on_hub else files.local_model(name, digest, tuned.address)):
        raise InputError(f"{run.path} started from {name}, which cannot be found. {cure}")
    source = ModelSource(place, trust, four_bit=four_bit)
    if source.digest != digest:
        raise InputError(f"{place} is not the model that {run.path} started from, or has changed. {cure}")
    return source
