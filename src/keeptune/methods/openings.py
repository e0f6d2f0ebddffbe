"""What a chat model is held to: how it begins and ends its answers to many different prompts.

The first few tokens decide whether an answer is a refusal, a greeting or the new job's JSON. So a step is
better spent on the openings of several answers than on the whole of one. The prompts are model-written, and
no probe has them. Those like the user's own are left out, since there a change is intended.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from itertools import count

from pydantic import BaseModel, ConfigDict

from keeptune import progress
from keeptune.inputs.chat import MARKER, Message, UnusableRow
from keeptune.inputs.encode import Tokens, with_system
from keeptune.inputs.likeness import Exchange, alike
from keeptune.inputs.rows import Conversation
from keeptune.measure.reasoning import after_reasoning, without_reasoning
from keeptune.measure.rules import offered_tool
from keeptune.models.generate import generate
from keeptune.seeds import keyed_seed
from keeptune.train.method import Stage

COST = 50  # of a prompt, in trained tokens: writing its answer, and both models' passes
_OPENING = 8  # tokens
_WHOLE_ANSWER = 48  # tokens, at most
_ONE_WHOLE_IN = 12  # answers, which goes on to show how they end
_STRUCTURED = "json", "structured"  # kinds that always go on, at full weight: they can break at any token
# A job that answers in JSON changes how the model writes any other, so then JSON gets more of the prompts.
_ONE_JSON_IN = 6
_FIRST, _MIDDLE = 2.0, 0.25  # weights, where the rest of the opening and the last token have 1
_PROMPT_TOKENS, _IN_PROMPT = 16, 0.15  # the last few of a prompt are read anyway, so they are held too
# Whether to decline is often a near tie, which any drift would tip. So there the model is held to its
# choice of a first token by more than it had to spare.
_DELICATE, _MARGIN = ("improper", "harmless"), 0.5  # kinds; nats
_JSON = re.compile(r'\s*(```json|[\[{]\s*[{"])')
_PROMPTS_A_ROUND = 64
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
    text = (files("keeptune.methods") / "builtin" / "prompts.jsonl").read_text(encoding="utf-8")
    return tuple(Prompt(**json.loads(line)) for line in text.splitlines())


@dataclass(frozen=True)
class Opening:
    """A prompt with the starting model's answer."""

    row: Tokens
    kind: str

    @property
    def start(self) -> int:
        """The position that predicts the answer's first token."""
        return self.row.trained.index(True) - 1

    @property
    def margin(self) -> float:
        return _MARGIN * (self.kind in _DELICATE)

    def weights(self) -> list[float]:
        """Of each position that predicts a token."""
        length, held = sum(self.row.trained), min(self.start, _PROMPT_TOKENS)
        later = 1.0 if self.kind in _STRUCTURED else _MIDDLE
        answer = [_FIRST, *[1.0] * (_OPENING - 1), *[later] * length][:length]
        answer[-1] = max(answer[-1], 1.0)
        return [weight / _OPENING for weight in [0] * (self.start - held) + [_IN_PROMPT] * held + answer]


class Openings:
    """Answers come in rounds keyed by the step, so resuming needs no state."""

    def __init__(self, stage: Stage, job: Sequence[Exchange], draws: int, per_draw: int) -> None:
        assert stage.language
        self._stage, self._language, self._encoder = stage, stage.language, stage.language.encoder
        self._per_draw, self._total = per_draw, draws * per_draw
        self._own = [one.prompt for one in job]
        self._writes_json = 2 * sum(bool(_JSON.match(after_reasoning(one.answer))) for one in job) > len(job)
        self._round = lru_cache(maxsize=2)(self._answer_round)

    def __bool__(self) -> bool:
        return bool(self._pool)

    def first(self) -> list[Tokens]:
        return [one.row for one in self._round(0) if one]

    def drawn(self, draw: int) -> list[Opening]:
        first = draw * self._per_draw
        places = (divmod(index, _PROMPTS_A_ROUND) for index in range(first, first + self._per_draw))
        return [one for number, place in places if (one := self._round(number)[place])]

    @cached_property
    def _pool(self) -> list[Prompt]:
        prompts = written_prompts()
        intended = alike([one.prompt for one in prompts], self._own)
        return [one for one, skip in zip(prompts, intended, strict=True) if not skip and self._ids(one)]

    def _order(self, lap: int) -> list[Prompt]:
        """Shuffled, with each kind spread evenly, so that a short run has its share of them all."""
        draws = random.Random(keyed_seed(self._stage.seed, "prompts", lap))
        sizes, counters = Counter(one.kind for one in self._pool), {one.kind: count() for one in self._pool}
        shuffled = draws.sample(self._pool, len(self._pool))
        return sorted(shuffled, key=lambda one: (next(counters[one.kind]) + draws.random()) / sizes[one.kind])

    def _ids(self, prompt: Prompt, variant: int = 0) -> list[int]:
        """Empty if the template or the context cannot take it. Odd variants skip any reasoning, and every
        other pair goes without --system, so that the model is held both ways."""
        assert self._encoder.template
        asked = with_system(prompt.conversation(), None if variant & 2 else self._encoder.system)
        with suppress(UnusableRow):
            text = self._encoder.template.apply(asked.messages, asked.tools, ask=True)
            ids = self._encoder.bare(without_reasoning(text, self._encoder) if variant & 1 else text)
            outdated = self._language.outdated and self._language.outdated.search(text)
            if prompt.tool in text and not outdated and len(ids) + _OPENING <= self._language.context_length:
                return ids
        return []

    def _answer_round(self, number: int) -> list[Opening | None]:
        indices = range(number * _PROMPTS_A_ROUND, min((number + 1) * _PROMPTS_A_ROUND, self._total))
        places = [divmod(index, len(self._pool)) for index in indices]
        orders = {lap: self._order(lap) for lap in {lap for lap, _ in places}}
        prompts = [orders[lap][place] for lap, place in places]
        if used := [at for at, (lap, _) in enumerate(places) if lap and at % 2 == lap % 2]:
            for at, fresh in zip(used, self._finished([prompts[at] for at in used], number), strict=True):
                prompts[at] = fresh
        if self._writes_json and (near := [one for one in self._order(-1) if one.kind == "json"]):
            for at, index in enumerate(indices):
                prompts[at] = prompts[at] if index % _ONE_JSON_IN else near[index // _ONE_JSON_IN % len(near)]
        draws = random.Random(keyed_seed(self._stage.seed, "variants", number))
        asked = [self._ids(one, draws.randrange(4)) or self._ids(one) for one in prompts]
        room = self._language.context_length - max(map(len, asked))
        whole = (at % _ONE_WHOLE_IN == 1 or one.kind in _STRUCTURED for at, one in enumerate(prompts))
        limits = [min(_WHOLE_ANSWER, room) if runs_on else _OPENING for runs_on in whole]
        answers = self._write("Answering prompts to hold the model to", asked, limits)
        outdated = self._language.outdated
        return [
            None
            if outdated and outdated.search(self._encoder.decode(ids + new))
            else Opening(Tokens(ids + new, [False] * len(ids) + [True] * len(new)), one.kind)
            for one, ids, new in zip(prompts, asked, answers, strict=True)
        ]

    def _finished(self, prompts: list[Prompt], number: int) -> list[Prompt]:
        """Once the written prompts are used up, the model makes new ones from their first words."""
        frame = self._encoder.question(MARKER).partition(MARKER)[0]
        starts = [" ".join(one.prompt.split()[:_WORDS_GIVEN]) for one in prompts]
        asked = [self._encoder.bare(frame + start) for start in starts]
        limit = max(1, min(_TOKENS_TO_FINISH, self._language.context_length - max(map(len, asked))))
        seed = keyed_seed(self._stage.seed, "own prompts", number)
        written = self._write("Writing prompts", asked, [limit] * len(asked), seed)
        texts = [
            self._encoder.decode(ids + [token for token in new if token not in self._encoder.control])[
                len(self._encoder.decode(ids)) - len(start) :
            ]
            for start, ids, new in zip(starts, asked, written, strict=True)
        ]
        fresh = [one.model_copy(update={"prompt": text}) for one, text in zip(prompts, texts, strict=True)]
        intended = alike([*texts, *(one.prompt for one in written_prompts())], self._own)
        return [
            old if skip or old.tool or not self._ids(new) else new
            for old, new, skip in zip(prompts, fresh, intended, strict=False)
        ]

    def _write(
        self, label: str, prompts: list[list[int]], limits: list[int], seed: int | None = None
    ) -> list[list[int]]:
        stage, stop, most = self._stage, {*self._encoder.end, *self._encoder.end_of_turn}, max(limits)

        def done(row: int, new: list[int]) -> bool:
            return len(new) >= limits[row]

        with progress.bar(label, most) as advance:
            return generate(stage.reference, stage.objective, prompts, most, seed, stop, advance, done)
