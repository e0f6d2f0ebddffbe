"""Choosing how rows become tokens, and tokens a loss: for a language model, or for a classifier."""

from keeptune import progress
from keeptune.errors import InputError, listed
from keeptune.inputs.encode import Encoder
from keeptune.inputs.labels import LabelEncoder, find_label, joined_labels
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Labelled, Row
from keeptune.models.objectives import CausalLM, Classifier, TokenObjective
from keeptune.models.placement import Placement
from keeptune.models.source import ModelSource
from keeptune.setup import defaults
from keeptune.setup.settings import DataSettings

_MOST_NEW_LABELS = 2000


def encoder_for(
    source: ModelSource,
    data: Reader,
    settings: DataSettings,
    placement: Placement,
    warnings: progress.Warnings,
) -> Encoder:
    """A classifier's has the model's labels, and then those that only `data` has."""
    if not source.labels:
        return Encoder(source.tokenizer, settings.system, settings.prompt_separator)
    known, met = source.labels, set[str]()
    for row in data:
        if isinstance(row, Row) and isinstance(row.content, Labelled):
            met.add(row.content.label)
        if len(met) > len(known) + _MOST_NEW_LABELS:
            raise InputError(
                f"{data.name} has over {_MOST_NEW_LABELS:,} labels. Name their column: --column label=NAME."
            )
    labels = joined_labels(known, met)
    new = labels[len(known) :]
    if new and all(find_label(name, known) is None for name in met):
        warnings.add(
            f"No label of {data.name} is one of the model's ({listed(known, 8)}), so all {len(new):,} are "
            "added as new. If they mean the same, spell them as the model does."
        )
    elif new:
        progress.note(f"New labels: {listed(new, 8)}.")
    return label_encoder(source.with_labels(labels), settings, placement)


def label_encoder(source: ModelSource, settings: DataSettings, placement: Placement) -> LabelEncoder:
    assert source.labels
    if settings.system is not None:
        raise InputError(f"{source.name} is a classifier, and takes no system prompt. Leave out --system.")
    return LabelEncoder(
        source.tokenizer, source.labels, defaults.max_length(settings.max_length, source, placement)
    )


def objective_for(encoder: Encoder, placement: Placement, micro_batch_tokens: int) -> TokenObjective:
    if not encoder.labels:
        return CausalLM(placement, micro_batch_tokens)
    tokenizer = encoder.tokenizer
    typed = any(tokenizer("a", "b").get("token_type_ids", []))
    return Classifier(placement, micro_batch_tokens, separator=tokenizer.sep_token_id if typed else None)


def share_labels(
    base: ModelSource, tuned: ModelSource, warnings: progress.Warnings
) -> tuple[ModelSource, ModelSource]:
    """Two classifiers, each with the labels of either, in one order. Language models stay as they are."""
    if not (base.labels and tuned.labels):
        return base, tuned
    lost = [name for name in base.labels if find_label(name, tuned.labels) is None]
    if lost:
        warnings.add(
            f"{tuned.name} has no label {listed(lost, 8)}, and so gets those rows wrong. If it only calls "
            "them otherwise, correct id2label in its config.json."
        )
    labels = joined_labels(base.labels, tuned.labels)
    return base.with_labels(labels), tuned.with_labels(labels)


def require_one_kind(base: ModelSource, tuned: ModelSource) -> None:
    if bool(base.labels) != bool(tuned.labels):
        classifier, writer = (base, tuned) if base.labels else (tuned, base)
        raise InputError(
            f"{classifier.name} is a classifier and {writer.name} is a language model, so they cannot be "
            "compared. Give the model that it was tuned from."
        )
