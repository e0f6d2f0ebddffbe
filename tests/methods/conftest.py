"""Stages and models for driving a method's hooks by hand."""

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder, document
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.models.adapters import trainable
from keeptune.models.objectives import CausalLM, Prediction
from keeptune.models.placement import choose_placement
from keeptune.train.method import Stage, TextContext


class OneTargetARow:
    """A classifier's objective, which has no tokens and no language."""

    def split(self, batch):
        return [batch.select([row]) for row in reversed(range(len(batch)))]

    def logits(self, model, batch):
        return model(batch.inputs["features"])[batch.weights != 0]

    def predict(self, model, batch):
        logits = self.logits(model, batch)
        targets = batch.targets[batch.weights != 0]
        return Prediction(functional.cross_entropy(logits, targets, reduction="none"), logits)


@pytest.fixture
def classifier():
    """Give a linear model with these weights, and a stage whose every batch is these rows."""

    def make(weight, features=((1.0,),), targets=(0,), steps=4):
        weight, rows = torch.tensor(weight), len(targets)
        model, reference = (nn.Linear(*weight.T.shape, bias=False) for _ in range(2))
        model.weight.data, reference.weight.data = weight, weight.clone()
        inputs = {"features": torch.tensor(features)}
        batch = Batch(inputs, torch.tensor(targets), torch.ones(rows), torch.arange(rows))
        return model, Stage(steps, 0, OneTargetARow(), lambda _: batch, reference.requires_grad_(False))

    return make


@pytest.fixture
def language_model(base):
    """Give a model to train, and a stage whose every batch is four rows of different lengths."""

    def make(lora=0, folder=base, steps=8, files=None):
        reference = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        encoder = Encoder(AutoTokenizer.from_pretrained(folder))
        texts = [*tiny.invoices(2), *tiny.sentences(2)]
        rows = [encoder.bare(text)[:length] for text, length in zip(texts, (6, 16, 11, 13), strict=True)]
        batch = collate([document(ids) for ids in rows])
        corpora = {role: Corpus(Reader(path, ReadOptions()), encoder) for role, path in (files or {}).items()}
        language = TextContext(encoder, 32, 256, sum(map(len, rows)), corpora)
        objective = CausalLM(choose_placement("cpu"), 30).fitted(reference)
        return trainable(reference, lora, seed=0), Stage(
            steps, 0, objective, lambda _: batch, reference, language
        )

    return make


@pytest.fixture
def displace():
    """Move every trained weight, as training would."""

    def move(model):
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
        return model

    return move


@pytest.fixture
def rows_of():
    """A batch's rows of tokens, without padding."""
    return lambda batch: [
        ids[mask == 1]
        for ids, mask in zip(batch.inputs["input_ids"], batch.inputs["attention_mask"], strict=True)
    ]


@pytest.fixture
def token_losses():
    """Of one row, by plain transformers."""
    return lambda model, ids: functional.cross_entropy(
        model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
    )
