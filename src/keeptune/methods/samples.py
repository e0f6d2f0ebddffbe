"""Text to replay beside the new data: the starting model's own samples, or a file of old text.

A step gets a few crops. Some are as long as real input; the others are ever shorter, because most
forgetting sits in the first few tokens and each crop brings one more beginning.
"""

import random
from dataclasses import dataclass
from functools import lru_cache

from keeptune import progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.chat import MARKER
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Tokens, document
from keeptune.inputs.examples import Examples
from keeptune.models.generate import generate
from keeptune.seeds import keyed_seed
from keeptune.train.method import Stage

_SHORTEST_CROP = 2
_SHORTEST_SAMPLE = 128  # input is seldom as short as the shortest training rows
_SHORTEST_TEXT = 48
_SAMPLES_TO_FILL_A_PASS = 32  # with fewer, reading the weights takes longer than multiplying by them
_FROM_THE_START = 0.25  # of crops; the others begin anywhere
_OTHER_PREFIX = 0.1  # of crops: with a start token where the tokenizer adds none, and the reverse
_CONVERSATIONS = 0.5  # of a chat model's samples
_QUESTION_TOKENS = 40
# Each round of samples serves steps until it has been replayed about this often.
_USES_PER_SAMPLE = 1.25
_MOST_SAMPLES_PER_ROUND = 64
_MOST_TOKENS_PER_ROUND = 1 << 14  # bounds the memory of the attention cache
_SAMPLING_COST = 0.8  # of a sampled token, in trained tokens


@dataclass(frozen=True)
class Sample:
    ids: list[int]  # a text has no start token here
    conversation: bool = False
    trained: list[bool] | None = None  # where only some tokens may be learned; it is then never cropped


class Replay:
    def __init__(self, stage: Stage, tokens_per_step: int) -> None:
        assert stage.language
        self._stage = stage
        self._encoder = encoder = stage.language.encoder
        self._tokens = tokens_per_step
        self._length = min(max(stage.language.max_length, _SHORTEST_SAMPLE), stage.language.context_length)
        start = encoder.tokenizer.bos_token_id
        self._start: list[int] = encoder.prefix or (encoder.end if start is None else [start])
        current = ([row for row in rows if not self._is_outdated(row.ids)] for rows in stage.language.lessons)
        self._lessons = [rows for rows in current if rows]

    def overhead(self) -> float:
        return 0.0

    def _draw(self, step: int, draws: random.Random, length: int) -> Sample:
        """To cut a crop of `length` from. It may be shorter."""
        raise NotImplementedError

    def batch(self, step: int, draw: int = 0) -> Batch:
        """Another `draw` gives other crops of the same step's text."""
        draws = random.Random(keyed_seed(self._stage.seed, "replay", step, draw))
        return collate([*self._rows(step, draws), *self._lesson_rows(step, draws)])

    def _lesson_rows(self, step: int, draws: random.Random) -> list[Tokens]:
        """As many tokens again from what earlier runs taught, which the model seldom writes unasked."""
        lessons, rows = self._lessons, list[Tokens]()
        while lessons and sum(map(len, rows)) < self._tokens:
            rows.append(draws.choice(lessons[(step + len(rows)) % len(lessons)]))
        return rows

    def _rows(self, step: int, draws: random.Random) -> list[Tokens]:
        crops: list[Tokens] = []
        left = self._tokens
        while left >= _SHORTEST_CROP:
            # Now and then a crop of full length comes first, even where it overdraws the step's tokens.
            longest = not crops and draws.random() < self._tokens / (3 * self._length)
            length = self._length if longest else min(self._length, max(_SHORTEST_CROP, left // 3))
            sample = self._draw(step, draws, length)
            if sample.trained:
                crop = Tokens(sample.ids, sample.trained)
            else:
                crop = document(self._crop(sample, length, draws))
            crops.append(document(crop.ids[:_SHORTEST_CROP]) if self._is_outdated(crop.ids) else crop)
            left -= len(crops[-1])
        return crops

    def _is_outdated(self, ids: list[int]) -> bool:
        assert self._stage.language
        pattern = self._stage.language.outdated
        return bool(pattern and pattern.search(self._encoder.decode(ids)))

    def _crop(self, sample: Sample, length: int, draws: random.Random) -> list[int]:
        if sample.conversation and length >= min(self._length, self._tokens) // 3:
            return sample.ids  # its answer comes last, and makes sense only after the rest
        usual, other = self._encoder.prefix, [] if self._encoder.prefix else self._start
        prefix = other if draws.random() < _OTHER_PREFIX else usual
        latest = max(0, len(sample.ids) - length)
        offset = (
            0 if draws.random() < _FROM_THE_START and not sample.conversation else draws.randint(0, latest)
        )
        return (prefix + sample.ids[offset:])[:length]


def replayable(corpus: Corpus, stage: Stage, length: int) -> Examples:
    assert stage.language
    measured = stage.language.measured
    examples = Examples(corpus, length, excluded=measured, column="digest")
    if not examples:
        raise InputError(
            f"{corpus.name} has no row to replay: each is unusable, or is also in a probe, and what is "
            "measured is never trained on. Give other old text."
        )
    if shared := corpus.count_among(measured):
        progress.warn(f"{shared} of the rows of {corpus.name} are also in a probe, and are not replayed.")
    return examples


class FileReplay(Replay):
    def __init__(self, stage: Stage, tokens_per_step: int, corpus: Corpus, masked: bool = True) -> None:
        """`masked` keeps a conversation's own mask, so that a turn marked as bad is not learned."""
        super().__init__(stage, tokens_per_step)
        self._examples, self._masked = replayable(corpus, stage, self._length), masked

    def _draw(self, step: int, draws: random.Random, length: int) -> Sample:
        row, tokens = self._examples[draws.randrange(len(self._examples))]
        plain = self._examples.corpus.rows[row]["document"]
        if self._masked and not plain:
            return Sample(tokens.ids, True, tokens.trained)
        if plain or not self._encoder.template:
            ids = tokens.ids[len(self._encoder.prefix) :]
            return Sample(ids if len(ids) > 1 else tokens.ids)
        return Sample(tokens.ids, conversation=True)


class SelfReplay(Replay):
    """Samples come in rounds keyed by the step, so long runs get fresh text and resuming needs no state."""

    def __init__(self, stage: Stage, tokens_per_step: int, conversations: bool = True) -> None:
        super().__init__(stage, tokens_per_step)
        self._talks = conversations and self._encoder.template
        wanted = stage.steps * tokens_per_step / _USES_PER_SAMPLE
        most = max(2, min(_MOST_SAMPLES_PER_ROUND, _MOST_TOKENS_PER_ROUND // self._length))
        # A token more in each sample costs a pass of the model, and a sample more costs little. So a short
        # run has many short samples, and joins them where it needs a long crop.
        self._sample_length = min(
            self._length, max(_SHORTEST_TEXT, round(wanted / min(most, _SAMPLES_TO_FILL_A_PASS)))
        )
        self._count = max(2, min(most, max(8, round(wanted / self._sample_length))))
        served = _USES_PER_SAMPLE * self._count * self._sample_length
        self._steps_per_round = max(1, round(served / tokens_per_step))
        # A last round that would serve only a few steps is not worth sampling.
        self._rounds = max(1, round(stage.steps / self._steps_per_round))
        self.samples = lru_cache(maxsize=1)(self._sample_round)

    def overhead(self) -> float:
        return _SAMPLING_COST * self._rounds * self._count * self._sample_length / self._stage.steps

    def _draw(self, step: int, draws: random.Random, length: int) -> Sample:
        samples = self.samples(step * self._rounds // self._stage.steps)
        sample = draws.choice(samples)
        if sample.conversation or length <= self._sample_length:
            return sample
        while len(sample.ids) < length:
            following = draws.choice([one for one in samples if not one.conversation])
            sample = Sample(sample.ids + self._encoder.end + following.ids)
        return sample

    def _sample_round(self, index: int) -> list[Sample]:
        seed = keyed_seed(self._stage.seed, "samples", index)
        conversations = self._conversations(round(_CONVERSATIONS * self._count), seed)
        return conversations + self._texts(self._count - len(conversations), seed)

    def _texts(self, count: int, seed: int) -> list[Sample]:
        """Most begin at the start token. The rest begin at a random token, which reaches code and
        other languages more often, and is the only way to get plain text out of a chat model."""
        encoder, draws = self._encoder, random.Random(seed)
        words = sorted(set(range(encoder.tokenizer.vocab_size)) - encoder.control)
        prompts = [
            self._start
            if self._start and index % 4 and not encoder.template
            else [*encoder.prefix, draws.choice(words)]
            for index in range(count)
        ]
        outputs = self._generate("text", prompts, self._sample_length - max(map(len, prompts)), seed)
        return [
            Sample([token for token in prompt if token not in self._start] + new)
            for prompt, new in zip(prompts, outputs, strict=True)
        ]

    def _conversations(self, count: int, seed: int) -> list[Sample]:
        """The model writes the user's turn, then answers it, then goes on as it likes."""
        encoder = self._encoder
        if not self._talks:
            return []
        opening, _, glue = encoder.question(MARKER).partition(MARKER)
        opening_ids = encoder.bare(opening)
        frame = len(opening_ids) + len(encoder.bare(glue))
        assert self._stage.language
        # A long system prompt must not crowd out the conversation.
        length = min(
            max(self._sample_length, frame + _SHORTEST_SAMPLE // 2), self._stage.language.context_length
        )
        asked = min(_QUESTION_TOKENS, (length - frame) // 2)
        if asked < 1 or not opening_ids:
            return []
        questions = self._generate("questions", [opening_ids] * count, asked, seed, encoder.control)
        prompts = [
            opening_ids + [token for token in question if token not in encoder.control] + encoder.bare(glue)
            for question in questions
        ]
        room = self._stage.language.context_length - max(map(len, prompts))
        answers = self._generate("answers", prompts, min(room, length - min(map(len, prompts))), seed + 1)
        return [Sample((prompt + new)[:length], True) for prompt, new in zip(prompts, answers, strict=True)]

    def _generate(
        self, what: str, prompts: list[list[int]], tokens: int, seed: int, stop: frozenset[int] = frozenset()
    ) -> list[list[int]]:
        with progress.bar(f"Sampling {what} to replay", tokens) as advance:
            return generate(
                self._stage.reference, self._stage.objective, prompts, tokens, seed, stop, advance
            )
