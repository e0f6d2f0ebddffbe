"""Linking a document's names to the words worth learning, so that a question can reach them.

A causal model learns a word from what precedes it. But a question gives the subject and little else, and
in half of LAMA's documents the subject comes only after the answer. So each step also trains on short rows:

    link   a name in the document + bridging words -> a phrase of the document, drawn by its weight
    decoy  a made-up name + bridging words         -> whatever the starting model predicts

    loss = task loss + strength * (mean loss of the links' phrases + hold * mean over decoys of their KL)

The weights are those of the stack, so Train-Attention's scorer chooses the phrases. A bridge is what leads
up to a drawn phrase, half of the time in another link, so only the name predicts the answer. Without the
decoys, every name would call up the commonest answers. Where the data says whose facts it replaces, those
subjects are the names, and never decoys.
"""

import random
import re
from collections.abc import Iterator

from pydantic import Field
from torch import Tensor, nn

from keeptune.errors import InputError
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Tokens, document
from keeptune.inputs.spans import Phrase, capitalised_words, phrases_of
from keeptune.models.modes import evaluating, without_dropout
from keeptune.models.objectives import CausalLM, forward_kl, local_losses, local_micro_batches
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, MethodSettings, Stage, with_fixed_weights

_LONGEST_BRIDGE = 3  # in words
_TOKENS_A_ROW = 8
_RAREST, _FAMOUS = 3, 0.05  # the most and the least that a name's length counts


class LinkSettings(MethodSettings):
    strength: float = Field(1.0, ge=0)
    links: int = Field(8, ge=1)  # for each document of a step
    decoys: float = Field(0.5, ge=0)  # for each link
    hold: float = Field(2.0, gt=0)


class Link(Method):
    name = "link"
    Settings = LinkSettings
    needs_reference = True
    shardable = True
    takes_pairs = False
    sweep = ({}, {"hold": 4.0}, {"decoys": 0.0})
    zero_strength = {"strength": 0.0}

    def prepare(self, model: nn.Module, stage: Stage) -> nn.Module:
        if not (stage.language and isinstance(stage.objective, CausalLM)):
            raise InputError("link joins the words of a text, so it suits language models only.")
        assert stage.reference
        self._stage, self._objective, self._reference = stage, stage.objective, stage.reference
        self._encoder, self._length = stage.language.encoder, stage.language.context_length
        self._subjects = subjects = stage.language.outdated
        self._words = [
            word for word in capitalised_words(self._encoder) if not (subjects and subjects.search(word))
        ]
        return model

    def overhead(self) -> float:
        rows = self.settings.links * (1 + self.settings.decoys) * len(self._stage.batches(0))
        return _TOKENS_A_ROW * rows if self.settings.strength else 0.0

    def extra_losses(self, step: int, model: nn.Module) -> Iterator[Tensor]:
        if not self.settings.strength:
            return
        links, decoys = self.rows(step, model)
        if not links:
            return
        batch = collate(links)
        scale = self.settings.strength / float(batch.weights.sum())
        yield from local_losses(self._objective, model, batch, scale)
        if not decoys:
            return
        scale = self.settings.strength * self.settings.hold / len(decoys)
        batch = self._objective.everywhere(collate(decoys))
        for part, factor in local_micro_batches(self._objective, model, batch):
            with evaluating(self._reference):
                teacher = self._objective.logits(self._reference, part).log_softmax(-1)
            with without_dropout(model):
                yield factor * scale * forward_kl(teacher, self._objective.logits(model, part)).sum()

    def rows(self, step: int, model: nn.Module) -> tuple[list[Tokens], list[Tokens]]:
        """The step's links and decoys."""
        draws = random.Random(keyed_seed(self._stage.seed, self.name, step))
        batch = with_fixed_weights(self._stage.batches(step), self._stage, model)
        documents = [phrases_of(batch, row, self._encoder) for row in range(len(batch))]
        tried = (_draw(one, draws, self._subjects) for one in documents for _ in range(self.settings.links))
        drawn = list(filter(None, tried))
        bridges = [bridge for _, bridge, _ in drawn]
        links = [
            self._encoder.continuation(
                " ".join([name, *(bridge if draws.random() < 0.5 else draws.choice(bridges))]), phrase
            )
            for name, bridge, phrase in drawn
        ]
        decoys = [
            " ".join([*draws.choices(self._words, k=draws.randint(1, 2)), *draws.choice(bridges)])
            for _ in range(round(self.settings.decoys * len(links)))
        ]
        return (
            [link for link in links if len(link) <= self._length],
            [document(ids[: self._length]) for ids in self._encoder.texts(decoys)] if decoys else [],
        )


def _draw(
    phrases: list[Phrase], draws: random.Random, subjects: re.Pattern[str] | None = None
) -> tuple[str, list[str], str] | None:
    """A name, a bridge and a phrase."""
    weights = [phrase.weight for phrase in phrases]
    if not sum(weights):
        return None
    (place,) = draws.choices(range(len(phrases)), weights)
    others = [at for at, one in enumerate(phrases) if one.text != phrases[place].text]
    names = [at for at in others if phrases[at].is_name] or others  # with no capitals, any word may be one
    names = [at for at in others if subjects and subjects.search(phrases[at].text)] or names
    if not names:
        return None
    # The subject is mostly a document's first name, or one near the answer, and takes several tokens.
    # A name of one token is a famous one, whose own facts a link would overwrite.
    nearest = sorted(names, key=lambda at: abs(at - place))
    odds = [
        (1 if at == names[0] else 1 / rank) * (min(phrases[at].tokens - 1, _RAREST) or _FAMOUS)
        for rank, at in enumerate(nearest, 1)
    ]
    (name,) = draws.choices(nearest, odds)
    before = [one.text for one in phrases[:place] if not one.is_name]
    return phrases[name].text, before[-draws.randint(1, _LONGEST_BRIDGE) :], phrases[place].text
