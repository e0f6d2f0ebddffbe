"""Rows to replay beside the new data: the starting model's own samples, or a file of old text.

A step gets a few crops. Some are as long as real input; the others are ever shorter, because most
forgetting is in the first few tokens and each crop adds another prefix. The rehearsal methods and EWC draw
their old text from here too.
"""

import math
import random
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache

from keeptune import processes, progress
from keeptune.errors import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.chat import MARKER
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import LabelEncoder, Tokens, document
from keeptune.inputs.examples import Examples
from keeptune.inputs.rows import Text
from keeptune.methods.anchor.teacher import from_teacher
from keeptune.models.generate import generate
from keeptune.models.modes import evaluating, onloaded
from keeptune.seeds import keyed_seed
from keeptune.train.method import Method, Stage, TextContext

_SHORTEST_CROP = 2
_SHORTEST_SAMPLE = 128  # input is seldom as short as the shortest training rows
_SHORTEST_TEXT = 48
_SAMPLES_TO_FILL_A_PASS = 32  # with fewer, reading the weights takes longer than multiplying by them
_FROM_THE_START = 0.25  # of crops; the others begin anywhere
_OTHER_PREFIX = 0.1  # of crops: with a start token where the tokenizer adds none, and the reverse
_CONVERSATIONS = 0.5  # of a chat model's samples
_QUESTION_TOKENS = 40
_LONGEST_SAMPLE = 128  # a token more in each sample costs a pass of the model, and a sample more costs little
_USES_PER_SAMPLE = 1.25
_FIRST_ROUND, _LONGEST_ROUND = 48, 192  # the steps that a round of samples serves
_MOST_SAMPLES_PER_ROUND = 512  # where steps need more, they use each more often, in other crops
_SAMPLING_COST = 0.55  # of a sampled token, in trained tokens
_FEWEST_WORDS, _MOST_WORDS = 3, 32
_FEWEST_TOKENS = 2  # one to read and one to predict


@dataclass(frozen=True)
class Sample:
    ids: list[int]  # a text has no start token here
    conversation: bool = False
    trained: list[bool] | None = None  # where only some tokens may be learned; it is then never cropped


class Replay:
    def __init__(self, stage: Stage, tokens_per_step: int) -> None:
        assert stage.language
        self._stage, self._language = stage, stage.language
        self._encoder = encoder = stage.language.encoder
        self._tokens = tokens_per_step
        window = stage.language.window or stage.language.max_length
        self._length = min(max(window, _SHORTEST_SAMPLE), stage.language.context_length)
        start = encoder.tokenizer.bos_token_id
        self._start: list[int] = encoder.prefix or (encoder.end if start is None else [start])
        earlier = stage.language.earlier_rows
        current = ([row for row in rows if not self._is_outdated(row.ids)] for rows in earlier)
        self._earlier = [rows for rows in current if rows]

    def overhead(self) -> float:
        return 0.0

    def _draw(self, step: int, draws: random.Random, length: int) -> Sample:
        """To cut a crop of `length` from. It may be shorter."""
        raise NotImplementedError

    def batch(self, step: int, draw: int = 0) -> Batch:
        """Another `draw` gives other crops of the same step's text."""
        draws = random.Random(keyed_seed(self._stage.seed, "replay", step, draw))
        return collate([*self._rows(step, draws), *self._earlier_rows(step, draws)])

    def _earlier_rows(self, step: int, draws: random.Random) -> list[Tokens]:
        """As many tokens again from what earlier stages taught, which the model seldom writes unprompted."""
        stages, rows = self._earlier, list[Tokens]()
        while stages and sum(map(len, rows)) < self._tokens:
            rows.append(draws.choice(stages[(step + len(rows)) % len(stages)]))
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
        pattern = self._language.outdated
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
        # The steps at which rounds begin and end. The first is short, so that training starts soon.
        self._edges, span = [0], _FIRST_ROUND
        while self._edges[-1] + 1.5 * span < stage.steps:
            self._edges.append(self._edges[-1] + span)
            span = min(2 * span, _LONGEST_ROUND)
        self._edges.append(stage.steps)
        self.samples = lru_cache(maxsize=1)(self._sample_round)

    def _shape(self, index: int) -> tuple[int, int]:
        """A round's samples, and the tokens of each. Long crops join several."""
        wanted = (self._edges[index + 1] - self._edges[index]) * self._tokens / _USES_PER_SAMPLE
        length = max(_SHORTEST_TEXT, round(wanted / _SAMPLES_TO_FILL_A_PASS))
        length = min(length, _LONGEST_SAMPLE, self._length)
        return min(_MOST_SAMPLES_PER_ROUND, max(8, round(wanted / length))), length

    def overhead(self) -> float:
        sampled = sum(math.prod(self._shape(index)) for index in range(len(self._edges) - 1))
        return _SAMPLING_COST * sampled / self._stage.steps

    def _draw(self, step: int, draws: random.Random, length: int) -> Sample:
        index = bisect_right(self._edges[1:-1], step)
        samples = self.samples(index)
        sample = draws.choice(samples)
        if sample.conversation or length <= self._shape(index)[1]:
            return sample
        while len(sample.ids) < length:
            following = draws.choice([one for one in samples if not one.conversation])
            sample = Sample(sample.ids + self._encoder.end + following.ids)
        return sample

    def _sample_round(self, index: int) -> list[Sample]:
        seed, (count, length) = keyed_seed(self._stage.seed, "samples", index), self._shape(index)
        conversations = self._conversations(round(_CONVERSATIONS * count), length, seed)
        return conversations + self._texts(count - len(conversations), length, seed)

    def _texts(self, count: int, length: int, seed: int) -> list[Sample]:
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
        outputs = self._generate("text", prompts, length - max(map(len, prompts)), seed)
        return [
            Sample([token for token in prompt if token not in self._start] + new)
            for prompt, new in zip(prompts, outputs, strict=True)
        ]

    def _conversations(self, count: int, length: int, seed: int) -> list[Sample]:
        """The model writes the user's turn, then answers it, then continues freely."""
        encoder = self._encoder
        if not self._talks:
            return []
        opening, _, glue = encoder.question(MARKER).partition(MARKER)
        opening_ids = encoder.bare(opening)
        frame = len(opening_ids) + len(encoder.bare(glue))
        # A long system prompt must not crowd out the conversation.
        length = min(max(length, frame + _SHORTEST_SAMPLE // 2), self._language.context_length)
        asked = min(_QUESTION_TOKENS, (length - frame) // 2)
        if asked < 1 or not opening_ids:
            return []
        questions = self._generate("questions", [opening_ids] * count, asked, seed, encoder.control)
        prompts = [
            opening_ids + [token for token in question if token not in encoder.control] + encoder.bare(glue)
            for question in questions
        ]
        room = self._language.context_length - max(map(len, prompts))
        answers = self._generate("answers", prompts, min(room, length - min(map(len, prompts))), seed + 1)
        return [Sample((prompt + new)[:length], True) for prompt, new in zip(prompts, answers, strict=True)]

    def _generate(
        self, what: str, prompts: list[list[int]], tokens: int, seed: int, stop: frozenset[int] = frozenset()
    ) -> list[list[int]]:
        stage = self._stage

        def sample() -> list[list[int]]:
            with progress.bar(f"Sampling {what} to replay", len(prompts) * tokens) as advance:

                def count(*_: object) -> bool:
                    advance(processes.count())
                    return False

                return generate(stage.reference, stage.objective, prompts, tokens, seed, stop, done=count)

        key = ["samples", prompts, tokens, seed, sorted(stop)]
        return [new.tolist() for new in from_teacher(stage, key, sample)]


class ClassifierReplay(Replay):
    """A classifier cannot write. It replays whole rows of a file, or else random words, which draw out much
    of what it knows (Krishna et al., arXiv 1910.12366). A row with no label gets the starting model's."""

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


def replay_for(
    stage: Stage, tokens_per_step: int, corpus: Corpus | None, conversations: bool = True
) -> Replay:
    assert stage.language
    if stage.language.encoder.labels:
        return ClassifierReplay(stage, tokens_per_step, corpus)
    if corpus is None:
        return SelfReplay(stage, tokens_per_step, conversations)
    return FileReplay(stage, tokens_per_step, corpus, masked=conversations)


class UsesOldText(Method):
    """A method that replays the file in its `data` setting, or else the starting model's own samples."""

    needs_reference = True
    # A chat model then writes conversations as well as text, and those of a file keep their masks.
    samples_conversations = True

    @property
    def _role(self) -> str:
        return f"{self.name} data"

    def files(self) -> dict[str, str]:
        return {self._role: self.settings.data} if self.settings.data else {}

    def language(self, stage: Stage) -> TextContext:
        if not stage.language:
            raise InputError(
                f"{self.name} needs old text, so it suits only models that read text. Use l2-sp."
            )
        return stage.language

    def old_text(self, stage: Stage, tokens_per_step: float) -> Replay:
        files, tokens = self.language(stage).files, max(_FEWEST_TOKENS, round(tokens_per_step))
        corpus = files[self._role] if self.settings.data else None
        return replay_for(stage, tokens, corpus, self.samples_conversations)
