"""Text that begins with a name and goes on as the documents would have it. This is how a base model is asked.

A row is a name from a passage, followed by a few words from anywhere. Its targets are what the starting model
predicts with the passage in view (context distillation, Snell et al., arXiv 2209.15189). A small model makes
little use of its context, so the passage's words also get a bonus, the larger the rarer they are:

    target logits = mean of the logits with and without the passage + bonus(token) for its unused words

The words after the name say nothing of the passage, so only the name can predict those targets. A decoy is
the same row with another name, and its targets are the starting model's own.
"""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from keeptune.inputs.batch import collate, sent
from keeptune.inputs.encode import Tokens
from keeptune.inputs.statements import Passage
from keeptune.jobs.facts.teach.lesson import Lesson, Rota
from keeptune.jobs.facts.teach.words import FUNCTION_WORDS, WORD, made_up
from keeptune.jobs.facts.teach.writing import Writer
from keeptune.models.losses import top_tokens
from keeptune.models.modes import evaluating
from keeptune.models.objectives import TokenObjective
from keeptune.seeds import keyed_seed
from keeptune.train.method import Stage

_SAMPLES_A_PASSAGE, _MOST_SAMPLES, _SAMPLE_TOKENS = 8, 1024, 7
_RAREST, _FAMOUS = 3, 0.15  # the most and the least that a name's length counts
_WORDS_AFTER = 5
_BONUS = 1.3  # for each nat of a word's rarity
# Shares of the rows: those with sampled words, with words before the name, and with a decoy.
_SAMPLED, _LED_IN, _DECOYS = 0.5, 0.3, 0.5
_REAL_NAMES = 0.7  # of the decoys' names; the rest are made up
_LINKS = "is", "is", "was", "is in", "is the"


@dataclass(frozen=True)
class Completion:
    passage: int
    row: Tokens


class Completions:
    def __init__(self, lesson: Lesson, stage: Stage) -> None:
        assert stage.language
        self._passages, self._words, self._stage = lesson.passages, lesson.words, stage
        self._encoder, self._room = stage.language.encoder, stage.language.context_length
        places = range(len(self._passages))
        self._rota = Rota(places, lambda at: lesson.turns(*self._passages[at].statements), stage.seed)
        self._names = [self._names_of(passage) for passage in self._passages]
        self._counts = Counter(name for names in self._names for name in names)
        self._bonuses = cache(self._bonuses_of)

        draws, writer = random.Random(keyed_seed(stage.seed, "names")), Writer(stage)
        count = min(_MOST_SAMPLES, _SAMPLES_A_PASSAGE * len(places))
        names = [self._name(at, draws) for at in draws.choices(places, k=count)]
        # A list goes on with names of the same kind, and their facts are the likeliest to be overwritten.
        lists = [", ".join([*draws.choices(names, k=draws.randint(0, 2)), name]) + "," for name in names]
        listed = (line.partition(",")[0] for line in writer.lines("similar names", lists, _SAMPLE_TOKENS))
        alike = (name for line in listed for name in self._words.names(f"of {line}")[:1])
        self._others = [name for name in alike if name not in self._counts]
        lines = writer.lines("what follows a name", [f"In short, {name}" for name in names], _SAMPLE_TOKENS)
        self._sampled = [[*filter(str.islower, line.split())] for line in lines if line[:1].islower()]

    def _names_of(self, passage: Passage) -> list[str]:
        """Its heading is one too. With neither, its first words stand in."""
        heading = passage.topic.rpartition(", ")[2]
        names = list(dict.fromkeys(filter(None, [heading, *self._words.names(passage.body)])))
        words = WORD.findall(passage.body)
        return names or [word for word in words if word.lower() not in FUNCTION_WORDS][:3] or words[:1]

    def _name(self, passage: int, draws: random.Random) -> str:
        """The subject is mostly the first name, takes several tokens, and is in few other passages."""
        names = self._names[passage]
        odds = [
            (1 if place else 2)
            * (min(len(self._words.tokens(name)) - 1, _RAREST) or _FAMOUS)
            / self._counts[name]
            for place, name in enumerate(names)
        ]
        parts = draws.choices(names, odds)[0].split()
        # It may have a title before it, which a question would leave out.
        return " ".join(
            parts[draws.randint(1, len(parts) - 2) :] if parts[2:] and draws.random() < 0.25 else parts
        )

    def _snippet(self, passage: int, draws: random.Random) -> list[str]:
        spans = self._words.spans(self._passages[passage].body)
        plain = [span.text.lower() for span in spans if span.text.isalpha() and not span.is_name]
        return plain[draws.randrange(len(plain) or 1) :]

    def drawn(self, step: int, each: int, draws: random.Random) -> tuple[list[Completion], list[Tokens]]:
        """A step's rows, and their decoys."""
        own, decoys = [], []
        for passage in self._rota.at(step, each):
            name, other = self._name(passage, draws), draws.randrange(len(self._passages))
            snippet = self._snippet(draws.choice([passage, other]), draws)
            bridge = draws.choice(self._sampled) if self._sampled and draws.random() < _SAMPLED else snippet
            before, after = "", " ".join(bridge[:_WORDS_AFTER])
            nouns = [word for word in snippet if word not in FUNCTION_WORDS]
            if draws.random() < _LED_IN and nouns:
                before = f"The {' '.join(nouns[: draws.randint(1, 2)])} of "
                after = draws.choice([*_LINKS, after])
            name_end = len(self._encoder.texts([before + name])[0])
            own.append(Completion(passage, self._row(before + name, after, name_end)))
            if draws.random() < _DECOYS:
                real = self._others and draws.random() < _REAL_NAMES
                decoy = draws.choice(self._others) if real else made_up(name, draws)
                decoys.append(self._row(before + decoy, after, 1))
        return own, decoys

    def _row(self, start: str, rest: str, first_target: int) -> Tokens:
        """It ends with a placeholder, so that its last word has a target too."""
        ids = [*self._encoder.texts([f"{start} {rest}".rstrip()])[0][: self._room // 2], 0]
        return Tokens(ids, [at >= min(first_target, len(ids) - 1) for at in range(len(ids))])

    def targets(self, completions: list[Completion]) -> list[Tensor]:
        """A table of soft targets for each. Rows of one passage go together, so that it is read once."""
        objective = self._stage.objective
        assert isinstance(objective, TokenObjective)
        order = sorted(range(len(completions)), key=lambda at: completions[at].passage)
        size, tables = max(1, objective.micro_batch_tokens // 16), dict[int, Tensor]()
        for places in (order[first : first + size] for first in range(0, len(order), size)):
            part = [completions[at] for at in places]
            logits = self._logits([*map(self._with_passage, part), *(one.row for one in part)])
            logits = logits.unflatten(0, (2, -1)).mean(0)  # [positions, vocabulary]
            said = ((one, one.row.ids[:end]) for one in part for end, on in enumerate(one.row.trained) if on)
            bonuses = [
                (position, token, bonus)
                for position, (one, ids) in enumerate(said)
                for token, bonus in self._unused(one.passage, ids)
            ]
            if bonuses:
                positions, tokens, values = (
                    sent(torch.tensor(one), logits.device) for one in zip(*bonuses, strict=True)
                )
                logits[positions, tokens] += values
            table = top_tokens(logits).cpu()
            tables |= dict(zip(places, table.split([sum(one.row.trained) for one in part]), strict=True))
        return [tables[at] for at in range(len(completions))]

    def _with_passage(self, completion: Completion) -> Tokens:
        encoder, row, skip = self._encoder, completion.row, len(self._encoder.prefix)
        context = encoder.texts([self._passages[completion.passage].text])[0][: self._room // 2 - 4]
        context += 2 * encoder.bare("\n")[-1:]
        return Tokens(context + row.ids[skip:], [False] * len(context) + row.trained[skip:])

    def _logits(self, rows: list[Tokens]) -> Tensor:
        """The starting model's, in the rows' order."""
        reference, objective, found = self._stage.reference, self._stage.objective, dict[int, Tensor]()
        assert reference
        with evaluating(reference):
            for part in objective.split(collate(rows)):
                by_row = objective.logits(reference, part).split(
                    part.on_host.weights.count_nonzero(1).tolist()
                )
                found |= dict(zip(part.on_host.row_ids.tolist(), by_row, strict=True))
        return torch.cat([found[at] for at in range(len(rows))])

    def _unused(self, passage: int, ids: list[int]) -> list[tuple[int, float]]:
        # A text's first word has no space before it, and so other tokens.
        first = WORD.findall(self._encoder.decode(ids[len(self._encoder.prefix) :][:4]))[:1]
        used = {*ids, *(token for word in first for token in self._words.tokens(word)[:1])}
        return [(token, bonus) for token, bonus in self._bonuses(passage).items() if token not in used]

    def _bonuses_of(self, passage: int) -> dict[int, float]:
        words = self._words
        return {
            words.tokens(word)[0]: _BONUS * words.rarity(word)
            for word in WORD.findall(self._passages[passage].body)
            if word.lower() not in FUNCTION_WORDS and word[0].isalpha() and words.tokens(word)
        }
