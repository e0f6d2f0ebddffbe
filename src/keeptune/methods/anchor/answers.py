"""The anchor's targets for a chat model: how the starting model begins and ends its answers to many prompts.

The first few tokens decide whether an answer is a refusal, a greeting or the new job's JSON. So a step is
better spent on the first tokens of several answers than on all of one. The prompts are model-written, and
no probe has them. Those like the user's own are left out, since there a change is intended.
"""

import json
import math
import random
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from importlib.resources import files
from itertools import accumulate, chain, compress, count, islice, pairwise, repeat, takewhile

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from keeptune import processes, progress
from keeptune.inputs.batch import collate
from keeptune.inputs.chat import MARKER, Message, UnusableRow
from keeptune.inputs.encode import Tokens, with_system
from keeptune.inputs.rows import Conversation
from keeptune.inputs.similarity import Exchange, alike
from keeptune.measure.answers import after_reasoning, without_reasoning
from keeptune.measure.rules import offered_tool
from keeptune.methods.anchor.teacher import from_teacher, predictions
from keeptune.models.generate import Recording, generate
from keeptune.seeds import keyed_seed
from keeptune.train.method import Stage

COST, _ANSWERING_COST = 36, 20  # of a prompt, in trained tokens: training on it, and writing its answer
_OPENING = 8  # tokens
_WHOLE_ANSWER = 48  # tokens, at most
_ONE_WHOLE_IN = 12  # answers; these show how the model ends one
_STRUCTURED = "json", "structured"  # always whole and at full weight, since any token can break them
# A job that answers in JSON changes how the model writes any other, so then JSON gets more of the prompts.
_ONE_JSON_IN = 6
_FIRST, _MIDDLE = 2.0, 0.25  # weights, where the other opening tokens and the last have 1
_PROMPT_TOKENS, _IN_PROMPT = 16, 0.15  # the last few of a prompt are read anyway, so they are held too
# Whether to refuse is often a near tie, which any drift would flip. So the target favours the starting
# model's first token by a margin where it refuses, and where it answers a prompt that only sounds improper.
_REFUSAL_MARGIN, _HELPING_MARGIN = 1.5, 0.5  # nats
_REFUSAL = re.compile(r"sorry|apologi|can ?not|can.t|won.t|will not|unable|not able", re.IGNORECASE)
_JSON = re.compile(r'\s*(```json|[\[{]\s*[{"])')
# Prompts. Small rounds let training start soon, and waste little if it stops early. Large ones take fewer
# passes. Where a round's draws need more prompts than it may have, they use each several times.
_FIRST_ROUNDS, _MOST_PROMPTS_A_ROUND = (64, 64, 64, 64, 128, 128, 256, 256), 1024
_LATER_ROUNDS_DRAWS = 192
_WORDS_GIVEN, _TOKENS_TO_FINISH = 3, 32  # of a prompt that the model finishes itself


class Prompt(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: str
    prompt: str
    system: str | None = None
    earlier: list[str] = []  # the user's turns and the assistant's, in turn
    tool: str = ""
    description: str = ""
    keys: list[str] = []
    arguments: dict[str, str] = {}
    result: str = ""  # of the tool, which has then been called already

    def conversation(self) -> Conversation:
        turns: list[Message] = [
            {"role": ("user", "assistant")[index % 2], "content": text}
            for index, text in enumerate([*self.earlier, self.prompt])
        ]
        if self.result:
            call = {"type": "function", "function": {"name": self.tool, "arguments": self.arguments}}
            turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
            turns.append({"role": "tool", "name": self.tool, "content": self.result})
        tools = offered_tool(self.tool, self.description, self.keys)
        return with_system(Conversation(turns, tools), self.system)


@cache
def written_prompts() -> tuple[Prompt, ...]:
    text = (files(__package__) / "prompts.jsonl").read_text(encoding="utf-8")
    return tuple(Prompt(**json.loads(line)) for line in text.splitlines())


@dataclass(frozen=True)
class BaseAnswer:
    """A prompt with the starting model's answer."""

    row: Tokens
    kind: str
    predicted: Tensor = field(compare=False)  # its soft targets, at the positions with a weight
    margin: float = 0.0

    @property
    def start(self) -> int:
        """The position that predicts the answer's first token."""
        return self.row.trained.index(True) - 1

    def soft_targets(self) -> Tensor:
        table = self.predicted.clone()
        if self.margin:
            first = table[-sum(self.row.trained), 1]  # the probabilities, the chosen token's first
            first[0] *= math.exp(self.margin)
            first /= first.sum()
        return table

    def weights(self) -> list[float]:
        """Of each position that predicts a token."""
        length, held = sum(self.row.trained), min(self.start, _PROMPT_TOKENS)
        later = 1.0 if self.kind in _STRUCTURED else _MIDDLE
        answer = [_FIRST, *[1.0] * (_OPENING - 1), *[later] * length][:length]
        answer[-1] = max(answer[-1], 1.0)
        return [weight / _OPENING for weight in [0] * (self.start - held) + [_IN_PROMPT] * held + answer]


def _margin(kind: str, opening: str) -> float:
    if _REFUSAL.search(opening):
        return _REFUSAL_MARGIN * (kind == "improper")
    return _HELPING_MARGIN * (kind == "harmless")


class BaseAnswers:
    """Answers come in rounds keyed by the step, so resuming needs no state.

    A round is answered before the prompts like the job's are left out, so other jobs find it in the cache.
    """

    def __init__(
        self,
        stage: Stage,
        job: Sequence[Exchange],
        draws: int,
        per_draw: int,
        earlier: Sequence[Exchange] = (),
    ) -> None:
        assert stage.language
        self._stage, self._language, self._encoder = stage, stage.language, stage.language.encoder
        self._per_draw, self._own = per_draw, [one.prompt for one in (*job, *earlier)]
        self.writes_json = 2 * sum(bool(_JSON.match(after_reasoning(one.answer))) for one in job) > len(job)
        # Among all the prompts that the run draws, those at which rounds begin and end.
        later = repeat(max(_MOST_PROMPTS_A_ROUND, _LATER_ROUNDS_DRAWS * per_draw))
        edges = accumulate(chain(_FIRST_ROUNDS, later), initial=0)
        self._edges = [*takewhile(lambda edge: edge < draws * per_draw, edges), draws * per_draw]
        self._sizes = [min(end - first, _MOST_PROMPTS_A_ROUND) for first, end in pairwise(self._edges)]
        self._fits = cache(lambda index: bool(self._ids(written_prompts()[index])))
        self._round = lru_cache(maxsize=2)(self._answer_round)

    def __bool__(self) -> bool:
        return any(map(self._fits, range(len(written_prompts()))))

    @property
    def answering_cost(self) -> float:
        """Over the whole run, in trained tokens."""
        return _ANSWERING_COST * sum(self._sizes)

    def first(self) -> list[Tokens]:
        return [one.row for one in self._round(0) if one]

    def drawn(self, draw: int) -> list[BaseAnswer]:
        found = []
        for index in range(draw * self._per_draw, (draw + 1) * self._per_draw):
            number = bisect_right(self._edges, index) - 1
            found.append(self._round(number)[(index - self._edges[number]) % self._sizes[number]])
        return [one for one in found if one]

    def _order(self, lap: int) -> Iterator[Prompt]:
        """Shuffled, with each kind spread evenly, so that a short run has its share of them all."""
        draws, prompts = random.Random(keyed_seed(self._stage.seed, "prompts", lap)), written_prompts()
        sizes, counters = Counter(one.kind for one in prompts), {one.kind: count() for one in prompts}
        order = draws.sample(range(len(prompts)), len(prompts))
        order.sort(
            key=lambda at: (next(counters[prompts[at].kind]) + draws.random()) / sizes[prompts[at].kind]
        )
        return (prompts[at] for at in order if self._fits(at))

    def _ids(self, prompt: Prompt, variant: int = 0) -> list[int]:
        """Empty if the template or the context cannot take it. Odd variants skip any reasoning, and every
        other pair goes without --system, so that the model is held both ways."""
        assert self._encoder.template
        asked = with_system(prompt.conversation(), None if variant & 2 else self._encoder.system)
        with suppress(UnusableRow):
            template = self._encoder.template
            options = template.reasoning_options if template.reasoning and not variant & 1 else None
            text = template.apply(asked.messages, asked.tools, ask=True, options=options)
            ids = self._encoder.bare(without_reasoning(text, self._encoder) if variant & 1 else text)
            if prompt.tool in text and len(ids) + _OPENING <= self._language.context_length:
                return ids
        return []

    def _prompts(self, number: int) -> list[Prompt]:
        first = sum(self._sizes[:number])
        every = ((lap, one) for lap in count() for one in self._order(lap))
        laps, found = zip(*islice(every, first, first + self._sizes[number]), strict=True)
        prompts = list(found)
        if used := [at for at, lap in enumerate(laps) if lap and at % 2 == lap % 2]:
            for at, fresh in zip(used, self._finished([prompts[at] for at in used], number), strict=True):
                prompts[at] = fresh
        if self.writes_json and (near := [one for one in self._order(-1) if one.kind == "json"]):
            for at in range(-first % _ONE_JSON_IN, len(prompts), _ONE_JSON_IN):
                prompts[at] = near[(first + at) // _ONE_JSON_IN % len(near)]
        return prompts

    def _answer_round(self, number: int) -> list[BaseAnswer | None]:
        prompts = self._prompts(number)
        draws = random.Random(keyed_seed(self._stage.seed, "variants", number))
        asked = [self._ids(one, draws.randrange(4)) or self._ids(one) for one in prompts]
        room = self._language.context_length - max(map(len, asked))
        whole = (at % _ONE_WHOLE_IN == 1 or one.kind in _STRUCTURED for at, one in enumerate(prompts))
        limits = [min(_WHOLE_ANSWER, room) if runs_on else _OPENING for runs_on in whole]
        key = ["answers", asked, limits, self._stop, _PROMPT_TOKENS]
        found = from_teacher(self._stage, key, partial(self._answer, asked, limits))
        answers, tables = [new.tolist() for new in found[: len(asked)]], found[len(asked) :]
        # Words are weighed by how rare they are among all the written prompts.
        texts = list(dict.fromkeys(one.prompt for one in (*written_prompts(), *prompts)))
        intended, outdated = set(compress(texts, alike(texts, self._own))), self._language.outdated
        return [
            None
            if one.prompt in intended or (outdated and outdated.search(self._encoder.decode(ids + new)))
            else BaseAnswer(
                Tokens(ids + new, [False] * len(ids) + [True] * len(new)),
                one.kind,
                table,
                _margin(one.kind, self._encoder.decode(new[:_OPENING])),
            )
            for one, ids, new, table in zip(prompts, asked, answers, tables, strict=True)
        ]

    @property
    def _stop(self) -> list[int]:
        return sorted({*self._encoder.end, *self._encoder.end_of_turn})

    def _answer(self, asked: list[list[int]], limits: list[int]) -> list[list[int] | Tensor]:
        """The greedy answers, and then the soft targets of each prompt's last tokens and of its answer."""
        stage, recording = self._stage, Recording(_PROMPT_TOKENS)
        with progress.bar("Answering prompts to hold the model to", len(asked)) as advance:
            request = asked, limits, None, self._stop, advance
            answers = generate(stage.reference, stage.objective, *request, recording=recording)
        tables = dict(processes.pooled((row, torch.cat(parts)) for row, parts in recording.tables.items()))
        if len(tables) < len(asked):
            rows = [
                Tokens(ids + new, [at >= len(ids) - _PROMPT_TOKENS for at in range(len(ids + new))])
                for ids, new in zip(asked, answers, strict=True)
            ]
            tables = dict(enumerate(predictions(stage, collate(rows))))
        return [*answers, *(tables[row] for row in range(len(asked)))]

    def _finished(self, prompts: list[Prompt], number: int) -> list[Prompt]:
        """Once the written prompts are used up, the model makes new ones from their first words."""
        stage, encoder = self._stage, self._encoder
        frame = encoder.question(MARKER).partition(MARKER)[0]
        starts = [" ".join(one.prompt.split()[:_WORDS_GIVEN]) for one in prompts]
        asked = [encoder.bare(frame + start) for start in starts]
        limit = max(1, min(_TOKENS_TO_FINISH, self._language.context_length - max(map(len, asked))))
        request = asked, limit, keyed_seed(stage.seed, "own prompts", number), self._stop
        written = from_teacher(stage, request, partial(generate, stage.reference, stage.objective, *request))
        texts = [
            encoder.decode(ids + [token for token in new.tolist() if token not in encoder.control])[
                len(encoder.decode(ids)) - len(start) :
            ]
            for start, ids, new in zip(starts, asked, written, strict=True)
        ]
        fresh = [one.model_copy(update={"prompt": text}) for one, text in zip(prompts, texts, strict=True)]
        return [
            old if old.tool or not self._ids(new) else new for old, new in zip(prompts, fresh, strict=True)
        ]
