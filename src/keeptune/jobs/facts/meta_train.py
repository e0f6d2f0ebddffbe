"""`keeptune facts meta-train`: training a scorer to say which tokens are worth learning."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch
from keeptune.inputs.encode import Tokens, document
from keeptune.inputs.facts import Fact
from keeptune.inputs.reader import Source
from keeptune.inputs.rows import Cloze, text_digest
from keeptune.jobs.facts.inputs import BaseLM, FactSettings, read_facts, with_preset
from keeptune.jobs.facts.meta_objective import MetaObjective, even_weights, new_scorer
from keeptune.jobs.facts.records import FactsFolder
from keeptune.measure.probes import item_of
from keeptune.methods.observers import EarlyStop
from keeptune.models import adapters
from keeptune.models.export import save_model
from keeptune.models.modes import evaluating
from keeptune.models.scorer import ScorerResult
from keeptune.models.source import ModelLike, ModelSource
from keeptune.reporting.formats import count
from keeptune.seeds import keyed_seed
from keeptune.setup.run import guarded
from keeptune.setup.settings import Config, build
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Stage, prepare_stage

_LENGTH = 128
_VALIDATION_SHARE = 5  # at most one document in this many
_VALIDATIONS = 5  # over a whole run
_PUBLISHED = {
    "steps": 1080,
    "batch_size": 16,
    "lr": 2e-4,
    "lora": 64,
    "layers": "all",
    "max_length": 512,
    "prompt": "schematic",
    "whole_words": False,
}


class MetaSettings(FactSettings):
    steps: int = Field(100, ge=1)
    batch_size: int = Field(8, ge=1)
    lr: float = Field(1e-3, gt=0)
    lora: int = Field(16, ge=1)  # the rank of the scorer's adapter, and of the learner's
    backbone: str | None = None  # the scorer's, if not the learner itself
    layers: PositiveInt | Literal["all"] | None = None  # the backbone's first ones; by default a third
    inner_fall: float = Field(0.1, gt=0)  # the nats that an unweighted inner step takes off a document's loss
    prompt: Literal["descriptive", "schematic"] = "descriptive"
    whole_words: bool = True  # in use, a word or a name has the highest weight among its tokens
    validation_documents: int = Field(48, ge=1)
    patience: int = Field(2, ge=1)
    checkpoint_every: int | None = Field(None, ge=1)


def meta_train(
    model: ModelLike,
    facts: Source,
    out: str | os.PathLike[str],
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    max_length: int | None = None,
    seed: int | None = None,
    checkpoint_every: int | None = None,
    preset: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    trust_remote_code: bool | None = None,
    tokenizer: Any = None,
    config: Config = None,
) -> ScorerResult:
    """Train a scorer against the learner `model`, and write it to the folder `out`.

    Called again with the same arguments, it resumes from the last checkpoint, or returns the finished result.
    """
    arguments = dict(locals())
    with guarded(), processes.together():
        settings = build(MetaSettings, config, with_preset(arguments, config, _PUBLISHED))
        folder, warnings = FactsFolder(out), progress.Warnings()
        folder.require_ours_or_empty()
        file = read_facts(facts, settings, warnings, stated=True, strict=True)
        source = ModelSource(model, settings.trust_remote_code, tokenizer)
        learner = backbone = BaseLM(source, settings, _LENGTH)
        if settings.backbone:
            source = ModelSource(settings.backbone, settings.trust_remote_code)
            backbone = BaseLM(source, settings, learner.max_length)
        if not backbone.source.tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {backbone.source.name} gives no character offsets. Use another model."
            )
        if backbone.source.tokenizer.get_vocab() != learner.source.tokenizer.get_vocab():
            raise InputError(
                f"backbone has another vocabulary than {learner.source.name}. Give one that shares it."
            )
        parts = _split(file.facts, file.name, settings)
        digests = {"facts": file.digest, "backbone": backbone.source.digest}
        # A stored run that lacks this setting weighs each token apart, and still does so when it resumes.
        lacks = folder.started and "whole_words" not in folder.manifest().settings
        free = ["whole_words"] * lacks
        settings = settings.model_copy(update=dict.fromkeys(free, False))
        with learner.open_run(folder, "facts meta-train", digests, [facts, settings.backbone], free) as paths:
            if not folder.finished:
                result = _train(learner, backbone, file.facts, *parts, settings, folder, warnings)
                folder.store(paths.out_of(result))
            return folder.read(ScorerResult)


def _split(facts: Sequence[Fact], name: str, settings: MetaSettings) -> tuple[list[int], list[int]]:
    """Rows to train and to validate on. Facts that share a document stay together."""
    documents = sorted({text_digest(fact.document) for fact in facts})
    if len(documents) < 2:
        raise InputError(f"{name} has one document, and one must be held out for validation. Give hundreds.")
    held = set(documents[: max(1, min(settings.validation_documents, len(documents) // _VALIDATION_SHARE))])
    training, validation = list[int](), list[int]()
    for row, fact in enumerate(facts):
        (validation if text_digest(fact.document) in held else training).append(row)
    return training, validation


def _as_stated(fact: Fact) -> str:
    """The answer, or else the alias that the document has: only that can be learned from it."""
    stated = fact.document[slice(*fact.span_in(fact.document) or (0, 0))].casefold()
    return next((alias for alias in (fact.answer, *fact.aliases) if alias.casefold() == stated), fact.answer)


def _around_answer(fact: Fact, learner: BaseLM) -> Tokens:
    """The document's start, or else the window that ends with its answer."""
    span = fact.span_in(fact.document)
    assert span
    ids, start = learner.encoder.texts([fact.document, fact.document[: span[1]]])
    prefix, length = learner.encoder.prefix, learner.max_length
    if len(start) > length:
        return document(prefix + start[len(prefix) - length :])
    return document(ids[:length] if len(ids) > 1 else learner.encoder.ended(ids))


def _train(
    learner: BaseLM,
    backbone: BaseLM,
    facts: Sequence[Fact],
    training: list[int],
    validation: list[int],
    settings: MetaSettings,
    folder: FactsFolder,
    warnings: progress.Warnings,
) -> ScorerResult:
    documents = [_around_answer(fact, learner) for fact in facts]
    prompts = [fact.schematic if settings.prompt == "schematic" else fact.prompts[0] for fact in facts]
    questions = [
        item_of(Cloze(prompt, _as_stated(fact)), 0, learner.encoder, learner.max_length).parts[0]
        for prompt, fact in zip(prompts, facts, strict=True)
    ]
    base, causal_lm = learner.load()
    body = base if backbone is learner else backbone.load()[0]
    scorer = new_scorer(body, backbone.source.name, settings.layers)
    scorer = adapters.trainable(scorer, settings.lora, settings.seed, checkpoint=folder.checkpoint)
    objective = MetaObjective(base, causal_lm, questions, settings.lora, keyed_seed(settings.seed, "learner"))
    size = min(settings.batch_size, len(training))

    @lru_cache(maxsize=1)
    def order(epoch: int) -> list[int]:
        return np.random.default_rng(keyed_seed(settings.seed, "order", epoch)).permutation(training).tolist()

    def batches(step: int) -> Batch:
        epoch, position = divmod(step, len(training) // size)
        return objective.batch(documents, order(epoch)[position * size : (position + 1) * size])

    held = objective.split(objective.batch(documents, validation))

    def validation_loss(model: torch.nn.Module) -> float:
        with evaluating(model):
            return fmean(loss for part in held for loss in objective.predict(model, part).losses.tolist())

    def loss_with_weight(weight: int) -> float:
        losses = (objective.answer_losses(part, weight * even_weights(part)) for part in held)
        return fmean(torch.cat(list(losses)).tolist())

    progress.note(
        f"{count(settings.steps, 'step')} of {size} from {len(training):,} facts; "
        f"{len(validation):,} validate."
    )
    objective.calibrate(batches(0), settings.inner_fall)
    untouched, even = loss_with_weight(0), loss_with_weight(1)
    stop = EarlyStop(validation_loss, -(-settings.steps // _VALIDATIONS), settings.patience, None)
    scorer, stage = prepare_stage(scorer, Stage(settings.steps, settings.seed, objective, batches), [stop])
    optimisation = Optimisation(settings.lr)
    log = train(scorer, stage, [stop], optimisation, folder.checkpoint, settings.checkpoint_every)
    if stop.best_loss >= even:
        warnings.add(
            "In validation, the scorer does no better than even weights. Give more facts or --steps."
        )
    # Its head is in fp32 already, and a merge in bf16 would round the adapter away.
    save_model(scorer.float(), backbone.source.tokenizer, folder.model, None, None)
    return ScorerResult(
        learner=learner.source.address,
        max_length=learner.max_length,
        facts=len(training),
        validation_facts=len(validation),
        steps=len(log),
        best_step=stop.best_step,
        seconds=sum(step.seconds for step in log),
        untouched=untouched,
        even=even,
        weighted=stop.best_loss,
        whole_words=settings.whole_words,
        warnings=warnings,
    )
