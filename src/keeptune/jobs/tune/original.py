"""The model that a line of chat jobs began with, which the anchor holds every later stage to."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from keeptune import hub, progress
from keeptune.errors import InputError
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.similarity import exchange, mostly_answers
from keeptune.methods.anchor import AnchorSettings
from keeptune.models import files
from keeptune.models.modes import offload
from keeptune.models.source import ModelSource
from keeptune.runs.cache import digest_of
from keeptune.runs.history import StoredModel
from keeptune.runs.paths import local_path
from keeptune.setup.memory import Footprint
from keeptune.setup.origin import starting_model
from keeptune.setup.run import versions
from keeptune.train.method import Teacher

INSTEAD = "so this stage is held to the last one, and their drifts add up"


def original_of(
    tuned: ModelSource,
    stored: StoredModel | None,
    rows: Sequence[Tokens],
    encoder: Encoder,
    warnings: progress.Warnings,
) -> StoredModel | None:
    """`stored` and `rows` are those of the run that made `tuned`. None where the line begins anew.

    It does so after any stage that may have changed the model beyond its own prompts on purpose, since the
    original would take that back: one mostly on documents, on preferences, or with a weaker anchor or none.
    """
    assert tuned.run
    settings = tuned.run.manifest().settings
    strength = max(settings["methods"].get(name, {}).get("strength", 0) for name in ("anchor", "durable"))
    usual = AnchorSettings.model_fields["strength"].default
    if not encoder.template or strength < usual or settings.get("beta"):
        return None
    if not mostly_answers([exchange(row, encoder) for row in rows]):
        return None
    if stored:
        return stored
    try:
        start = starting_model(tuned, tuned.run)
        name = files.public_name(start.address, start.digest)
        commit = "" if local_path(start.address) else f"@{hub.snapshot(start.address).commit}"
    except InputError:
        warnings.add(f"The model that {tuned.name} started from cannot be found, {INSTEAD}.")
        return None
    return StoredModel(name=name + commit, digest=start.digest, four_bit=start.four_bit)


def load_original(
    stored: StoredModel, tuned: ModelSource, memory: Footprint, tokens: int, warnings: progress.Warnings
) -> Teacher | None:
    """`memory` is the plan for a pass of so many `tokens` without it."""
    placement, name = memory.placement, hub.split(stored.name)[0].removeprefix(files.LOCAL)
    # In full tuning on a GPU it runs between steps, in the room that gradients take within one.
    resident = memory.lora or placement.fsdp or placement.device.type == "cpu"
    if resident and not replace(memory, teachers=max(1, memory.teachers) + 1).fits(tokens, memory.free):
        warnings.add(f"Memory is too short for the original model, {name}, {INSTEAD}.")
        return None
    if not (source := _open(stored, tuned)):
        warnings.add(f"The original model, {name}, is gone or has changed, {INSTEAD}.")
        return None
    progress.note(f"Outside the earlier stages' jobs, the model is held to the original one, {name}.")
    model = source.load(placement, None if memory.lora else torch.float32, merge=True)
    if not (memory.lora or placement.fsdp):
        offload(model)
    # The key of the first stage's teacher, so that what it wrote then is found in the cache.
    return Teacher(model, digest_of([source.digest, source.labels, bool(memory.lora), versions()]))


def _open(stored: StoredModel, tuned: ModelSource) -> ModelSource | None:
    with suppress(InputError):
        place = files.located(stored.name, stored.digest, tuned.address)
        source = ModelSource(place, tuned.trust_remote_code, four_bit=stored.four_bit)
        if source.digest == stored.digest:
            return source
    return None
