"""Choosing what to replay, and what a classifier replays, since it cannot write."""

import random
from dataclasses import replace

from keeptune.inputs.batch import Batch
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Tokens
from keeptune.inputs.labels import LabelEncoder
from keeptune.inputs.rows import Text
from keeptune.methods.samples import FileReplay, Replay, SelfReplay, replayable
from keeptune.models.modes import evaluating
from keeptune.models.offload import onloaded
from keeptune.train.method import Stage

_FEWEST_WORDS, _MOST_WORDS = 3, 32


def replay_for(
    stage: Stage, tokens_per_step: int, corpus: Corpus | None, conversations: bool = True
) -> Replay:
    assert stage.language
    if stage.language.encoder.labels:
        return ClassifierReplay(stage, tokens_per_step, corpus)
    return (
        FileReplay(stage, tokens_per_step, corpus, masked=conversations)
        if corpus is not None
        else SelfReplay(stage, tokens_per_step, conversations)
    )


class ClassifierReplay(Replay):
    """Whole rows of a file, or else random words, which draw out much of what a classifier knows
    (Krishna et al., arXiv 1910.12366). A row with no label gets the starting model's."""

    def __init__(self, stage: Stage, tokens_per_step: int, corpus: Corpus | None) -> None:
        super().__init__(stage, tokens_per_step)
        assert stage.language and isinstance(self._encoder, LabelEncoder)
        self._lenient = self._encoder.for_replay()
        self._examples = None if corpus is None else replayable(corpus, stage, stage.language.max_length)
        tokenizer = self._encoder.tokenizer
        unused = {index for token, index in tokenizer.get_vocab().items() if token.startswith("[unused")}
        self._words = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids) - unused)

    def _rows(self, step: int, draws: random.Random) -> list[Tokens]:
        rows: list[Tokens] = []
        while sum(map(len, rows)) < self._tokens:
            if self._examples:
                rows.append(self._examples[draws.randrange(len(self._examples))][1])
            else:
                words = draws.choices(self._words, k=draws.randint(_FEWEST_WORDS, _MOST_WORDS))
                rows.append(self._lenient.for_training(Text(self._encoder.decode(words) + ".")))
        return rows

    def batch(self, step: int, draw: int = 0) -> Batch:
        batch, stage = super().batch(step, draw), self._stage
        lacking = (batch.weights != 0) & (batch.targets == self._lenient.unlabelled)  # [rows, positions]
        if not lacking.any():
            return batch
        assert stage.reference
        guesses = batch.row_ids.clone()
        with onloaded(stage.reference), evaluating(stage.reference):
            for part in stage.objective.split(batch):
                guesses[part.row_ids.cpu()] = stage.objective.logits(stage.reference, part).argmax(-1).cpu()
        return replace(batch, targets=batch.targets.where(~lacking, guesses[:, None]))
