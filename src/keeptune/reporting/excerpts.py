"""Choose the rows that a page quotes, and cut them to a readable size."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, takewhile

from keeptune.runs.records import ItemScore, Reply, Result, Role, RunData

SHADES = (0.1, 0.5, 1.0, 2.0)  # the change, in nats, at which each deeper shade starts
_MOST_TOKENS = 160
_MOST_PROMPT_CHARACTERS = 280
_MOST_ANSWER_CHARACTERS = 160


@dataclass(frozen=True)
class Token:
    text: str
    scored: bool
    before: float
    after: float

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def shade(self) -> int:
        """From -4, much likelier than before, to 4, much less likely."""
        depth = bisect_right(SHADES, abs(self.change))
        return -depth if self.change < 0 else depth


@dataclass(frozen=True)
class Excerpt:
    probe: str
    line: int
    scored: int
    before: float  # mean loss over the whole row, even where `tokens` is a part of it
    after: float
    tokens: list[Token]  # empty where the text was left out
    cut_start: bool
    cut_end: bool


@dataclass(frozen=True)
class Flip:
    probe: str
    line: int
    change: float
    prompt: str  # this and the rest are empty where the text was left out
    expected: str
    before: str | None
    after: str | None


def most_changed(evidence: RunData, role: Role, limit: int) -> list[Excerpt]:
    """The keep rows that lost most, or the learn rows that gained most.

    Rows are ranked by total change: by the mean, one-token answers would take every place.
    Each probe has a share of the places, so that one with long rows does not take them all either.
    """
    names = {name for name, probe in evidence.result.probes.items() if probe.role == role}
    sign = 1 if role == "keep" else -1
    moved = [item for item in evidence.items if item.probe in names and sign * _total(item) > 1e-3]
    moved.sort(key=lambda item: -sign * _total(item))
    share = max(2, math.ceil(limit / max(1, len({item.probe for item in moved}))))
    taken: Counter[str] = Counter()
    chosen = []
    for item in moved:
        taken[item.probe] += 1
        if taken[item.probe] <= share:
            chosen.append(item)
    return [_excerpt(item, sign) for item in chosen[:limit]]


def flips(evidence: RunData, role: Role, *, now_right: bool) -> list[Flip]:
    """The answers whose correctness changed one way, the largest change of loss first."""
    by_probe, task = defaultdict(list), evidence.result.task
    for item in evidence.items:
        probe = evidence.result.probes.get(item.probe)
        # The task's generated answers have a section of their own, which these would seem to contradict.
        if task and item.probe == task.probe:
            continue
        if probe and probe.role == role and item.right_before is not None:
            by_probe[item.probe].append(item)
    found = []
    for items in by_probe.values():
        preamble = _preamble([_prompt(item) for item in items])
        found += [
            _flip(item, preamble)
            for item in items
            if item.right_after == now_right and item.right_before != now_right
        ]
    return sorted(found, key=lambda flip: flip.change, reverse=not now_right)


def flipped_replies(evidence: RunData, *, now_passing: bool) -> list[tuple[list[str], Reply]]:
    """The answers that flipped one way, each with the rules that it flipped on.

    The rules take turns, the most significant first, so that the first few shown tell the whole story.
    """
    passed = evidence.result.behaviour.passed if evidence.result.behaviour else {}
    turns: Counter[str] = Counter()
    ranked = []
    for reply in evidence.replies:
        after = reply.passed_after
        names = [name for name, old in reply.passed_before.items() if old != after[name] == now_passing]
        if names:
            name = min(names, key=lambda name: passed[name].p_value)
            turns[name] += 1
            ranked.append(((not passed[name].significant, turns[name], passed[name].p_value), names, reply))
    return [(names, reply) for _, names, reply in sorted(ranked, key=lambda entry: entry[0])]


def shared_answers(results: dict[str, Result]) -> list[tuple[str, list[tuple[str, str, bool]]]]:
    """Each of the user's prompts, with the base's answer and each run's: whose, what, and if it ended."""
    prompts: dict[tuple[int, str], list[tuple[str, str, bool]]] = {}
    for name, result in results.items():
        for one in result.answers:
            answers = prompts.setdefault((one.line, one.prompt), [("base", one.before, one.stopped_before)])
            answers.append((name, one.after, one.stopped_after))
    return [(prompt, answers) for (_, prompt), answers in prompts.items()]


def _total(item: ItemScore) -> float:
    return sum(item.loss_after) - sum(item.loss_before)


def _excerpt(item: ItemScore, sign: int) -> Excerpt:
    tokens = _tokens(item)
    # A long row is shown where it changed most.
    sums = [0.0, *accumulate(sign * token.change for token in tokens)]
    starts = range(max(1, len(tokens) - _MOST_TOKENS + 1))
    start = max(starts, key=lambda at: sums[min(at + _MOST_TOKENS, len(tokens))] - sums[at])
    scored = len(item.loss_before)
    return Excerpt(
        probe=item.probe,
        line=item.line,
        scored=scored,
        before=sum(item.loss_before) / scored,
        after=sum(item.loss_after) / scored,
        tokens=tokens[start : start + _MOST_TOKENS],
        cut_start=start > 0,
        cut_end=start + _MOST_TOKENS < len(tokens),
    )


def _tokens(item: ItemScore) -> list[Token]:
    """A character that takes several tokens is shown once, with the loss of them all."""
    losses = zip(item.loss_before, item.loss_after, strict=True)
    tokens = []
    pending: list[tuple[float, float]] = []
    for index, (piece, scored) in enumerate(zip(item.pieces, item.scored, strict=False), start=1):
        if scored:
            pending.append(next(losses))
        if piece or (pending and index == len(item.pieces)):
            before, after = sum(pair[0] for pair in pending), sum(pair[1] for pair in pending)
            tokens.append(Token(piece or "\N{REPLACEMENT CHARACTER}", bool(pending), before, after))
            pending = []
    return tokens


def _answer_start(item: ItemScore) -> int:
    """Where the last run of scored tokens begins: earlier turns of a conversation are its prompt."""
    starts = [at for at, scored in enumerate(item.scored) if scored and not (at and item.scored[at - 1])]
    return starts[-1] if starts else 0


def _prompt(item: ItemScore) -> str:
    return "".join(item.pieces[: _answer_start(item)])


def _preamble(prompts: list[str]) -> int:
    """The length of the whole lines that open every prompt, such as a chat template's system message."""
    if len(set(prompts)) < 2:
        return 0
    lines = zip(*(prompt.split("\n")[:-1] for prompt in prompts), strict=False)
    return sum(len(same[0]) + 1 for same in takewhile(lambda line: len(set(line)) == 1, lines))


def _flip(item: ItemScore, preamble: int) -> Flip:
    prompt = _prompt(item)[preamble:].strip()
    start = _answer_start(item)
    pairs = zip(item.pieces[start:], item.scored[start:], strict=False)
    expected = "".join(piece for piece, scored in pairs if scored).strip()
    if len(prompt) > _MOST_PROMPT_CHARACTERS:
        prompt = "…" + prompt[-_MOST_PROMPT_CHARACTERS:]
    if len(expected) > _MOST_ANSWER_CHARACTERS:
        expected = expected[:_MOST_ANSWER_CHARACTERS] + "…"
    return Flip(
        probe=item.probe,
        line=item.line,
        change=_total(item) / max(1, len(item.loss_before)),
        prompt=prompt,
        expected=expected,
        before=_ending(item.answer_before),
        after=_ending(item.answer_after),
    )


def _ending(answer: str | None) -> str | None:
    """An answer stops at its first wrong token, so the end is the part worth showing."""
    if answer is None or len(answer) <= _MOST_ANSWER_CHARACTERS:
        return answer
    return "…" + answer[-_MOST_ANSWER_CHARACTERS:]
