"""The sections of a run's report that quote rows, prompts and answers, and the choice of what to quote."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, takewhile

from keeptune.reporting import formats, tables
from keeptune.reporting.blocks import (
    Box,
    Content,
    Custom,
    Heading,
    Paragraph,
    Quote,
    Said,
    Section,
    folded,
    in_terminal,
    marked,
    on_page,
    table_key,
)
from keeptune.reporting.formats import clipped, count, typeset
from keeptune.runs.records import Answer, ItemScore, Miss, Reply, Result, Role, RunData, Spillover, TaskScore

_SHADES = (0.1, 0.5, 1.0, 2.0)  # the change, in nats, at which each deeper shade starts
_MOST_TOKENS = 160
_MOST_PROMPT_CHARACTERS = 280
_MOST_ANSWER_CHARACTERS = 160
_FORGOTTEN_ROWS, _LEARNED_ROWS, _GENERATIONS, _MOST_FLIPS, _MOST_MISSES = 6, 3, 8, 50, 100
_CHARACTERS_ON_PAGE = 400
# In the terminal:
_EXAMPLES, _LINES_LISTED, _CHARACTERS = 3, 20, 130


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
        depth = bisect_right(_SHADES, abs(self.change))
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


def task_section(task: TaskScore) -> Section:
    notes = " ".join(tables.score_notes(task))
    intro = marked(
        "Both models answered the prompts of <bdi>{}</bdi> greedily: <b>{} {}</b>. {} {}",
        task.probe,
        typeset(formats.share_change(task)),
        formats.METRICS[task.metric],
        "F1 is the overlap of words between the start of an answer and the start of the expected one."
        if task.metric == "f1"
        else "Case and outer spaces are ignored, and JSON is compared as parsed.",
        typeset(notes),
    )
    quoted = [miss for miss in task.wrong[:_MOST_MISSES] if miss.prompt is not None]
    content = [tables.fields(task) if task.all_fields else None, table_key(notes) if task.cut else None]
    if task.wrong:
        rest = ", ".join(str(miss.line) for miss in task.wrong[len(quoted) :])
        content.append(
            on_page(
                Heading("Still wrong" if task.metric == "exact" else "Lowest scores", len(task.wrong)),
                folded(list(map(_miss, quoted)), 4),
                Paragraph(rest and f"{'And lines' if quoted else 'Lines'} {rest}.", style="notes"),
            )
        )
    # Free text always differs from its reference, so its lowest scores are left to the page.
    if task.wrong and task.metric == "exact":
        lines = ", ".join(str(miss.line) for miss in task.wrong[:_LINES_LISTED])
        more = f" and {len(task.wrong) - _LINES_LISTED:,} more" if task.wrong[_LINES_LISTED:] else ""
        examples = [
            [
                _brief(f"Line {miss.line}", clipped(miss.prompt or "", _CHARACTERS - 3, keep_end=True)),
                _brief("Expected", miss.expected or ""),
                _brief("Got", miss.got or "", miss.stopped),
            ]
            for miss in quoted[:_EXAMPLES]
        ]
        title = Heading(f"Still wrong: line{'s' * (len(task.wrong) > 1)} {lines}{more}")
        content.append(in_terminal(title, examples))
    return Section("The task", content, intro, "task")


def _miss(miss: Miss) -> Quote:
    answers = [
        Said("Expected", clipped(miss.expected or "", _CHARACTERS_ON_PAGE), "good"),
        Said(_cut("Got", miss.stopped), clipped(miss.got or "", _CHARACTERS_ON_PAGE), "bad"),
    ]
    prompt = clipped(miss.prompt or "", _CHARACTERS_ON_PAGE, keep_end=True)
    return Quote(f"Line {miss.line}", prompt, answers, stacked=True)


def spillover_section(spill: Spillover) -> Section:
    intro = marked(
        "Of {} that have nothing to do with the new data, <b>{}</b> were answered in its manner: with its "
        "openings, its words or its shape. {}",
        count(spill.items, "built-in prompt"),
        typeset(formats.share_change(spill)),
        "The rise is significant." if spill.rose else "There is no significant rise.",
    )
    quotes = [before_and_after("Built-in prompt", one) for one in spill.examples]
    examples = [
        [_brief("Asked", one.prompt), _brief("Got", one.after, one.stopped_after)]
        for one in spill.examples[:_EXAMPLES]
    ]
    title = Heading(f"Spill-over: {count(spill.began, 'prompt')}") if examples else None
    content = [on_page(Paragraph(intro), folded(quotes, 3)), in_terminal(title, examples)]
    return Section("Spill-over", content, id="spillover")


def prompts_section(result: Result) -> Section:
    quotes = [
        before_and_after(f"Line {one.line}{', the same answer' * (one.before == one.after)}", one)
        for one in result.answers
    ]
    intro = "Each was answered greedily by both models. The verdict does not rest on them."
    return Section("Your prompts", quotes, intro, "prompts")


def shared_answers(results: dict[str, Result]) -> Content:
    """Each of the user's prompts, with the base's answer and each run's."""
    prompts: dict[tuple[int, str], list[tuple[str, str, bool]]] = {}
    for name, result in results.items():
        for one in result.answers:
            answers = prompts.setdefault((one.line, one.prompt), [("base", one.before, one.stopped_before)])
            answers.append((name, one.after, one.stopped_after))
    return [
        [
            on_page(Quote("", prompt, [Said(_cut(name, stopped), text) for name, text, stopped in answers])),
            in_terminal(Heading(prompt), [_brief(*answer) for answer in answers]),
        ]
        for (_, prompt), answers in prompts.items()
    ]


def row_sections(data: RunData) -> Content:
    def section(title: str, id: str, rows: list[Excerpt], intro: str, shading: str = "") -> Section:
        shaded = any(row.tokens for row in rows)
        legend = Custom("shade_legend", {"edges": _SHADES}) if shaded else None
        cards = [Custom("excerpt", {"row": row}) for row in rows]
        return Section(title, [legend, cards], intro + shading * shaded, id)

    return [
        section(
            "The rows most forgotten",
            "forgotten",
            most_changed(data, "keep", _FORGOTTEN_ROWS),
            "The largest total rises of loss, a few from each probe. These are the worst cases, and even a "
            "harmless run has some.",
            " Each token is shaded by its change of loss, in nats; hover over it for the figures. Grey text "
            "was given, not scored.",
        ),
        section(
            "The rows best learned",
            "learned",
            most_changed(data, "learn", _LEARNED_ROWS),
            "The largest total falls of loss, among the rows to learn.",
        ),
    ]


def flips_section(data: RunData) -> Content:
    if all(item.right_before is None for item in data.items):
        return None

    def side(title: str, id: str, found: list[Flip], now_right: bool) -> Box:
        quotes = [_flip_quote(flip, now_right) for flip in found[:_MOST_FLIPS]]
        listed = folded(quotes, 4, len(found)) if found else Paragraph("None.")
        return Box("", [Heading(title, len(found)), listed], id)

    lost = [flip for role in formats.ROLES[::-1] for flip in flips(data, role, now_right=False)]
    gained = [flip for role in formats.ROLES for flip in flips(data, role, now_right=True)]
    content: Content = Paragraph("None. No answer went from right to wrong, or from wrong to right.")
    if lost or gained:
        sides = [side("Right → wrong", "lost", lost, False), side("Wrong → right", "gained", gained, True)]
        note = "A wrong answer is shown up to its first wrong token, so it may stop in the middle of a word."
        content = [Paragraph(note), Box("pair", sides)]
    return Section("Answers that flipped", content, id="flips")


def _flip_quote(flip: Flip, now_right: bool) -> Quote:
    before, after = (flip.before, flip.expected) if now_right else (flip.expected, flip.after)
    answers = [
        Said(label, text, "good" if right else "bad")
        for label, text, right in (("Said", before, not now_right), ("Now says", after, now_right))
        if text is not None and (flip.prompt or flip.expected)
    ]
    source = marked("<bdi>{}</bdi>, line {}", flip.probe, flip.line)
    change = marked("loss <b>{}</b>", typeset(formats.signed(flip.change, 2)))
    return Quote(source, flip.prompt, answers, change, stacked=True)


def generations_section(runs: dict[str, RunData]) -> Section:
    prompts: dict[tuple[str, str], dict[str, Said]] = {}
    for name, run in runs.items():
        for one in run.generations:
            answers = prompts.setdefault((one.probe, one.prompt), {"": Said("Before", one.before)})
            answers[name] = Said(name, one.after)
    quotes = [
        Quote(marked("<bdi>{}</bdi>", probe), prompt, list(answers.values()))
        for (probe, prompt), answers in prompts.items()
    ]
    title, when, verdict = (
        ("In their own words", "before tuning and after each run", "verdicts do")
        if len(runs) > 1
        else ("In its own words", "before and after tuning", "verdict does")
    )
    intro = f"The same prompts, continued {when}. They illustrate; the {verdict} not rest on them."
    return Section(title, quotes[:_GENERATIONS], intro, "generations")


def before_and_after(source: str, one: Answer | Reply) -> Quote:
    if one.before is None or one.after is None:
        return Quote(source, one.prompt)
    before, after = _cut("Before", one.stopped_before), _cut("After", one.stopped_after)
    return Quote(source, one.prompt, [Said(before, one.before), Said(after, one.after)])


def _cut(label: str, stopped: bool) -> str:
    return label if stopped else f"{label} (cut off)"


def _brief(label: str, text: str, stopped: bool = True) -> Paragraph:
    """A quotation on one line or two of the terminal."""
    words = " ".join(text.split()) + "..." * (not stopped)
    return Paragraph(clipped(words, _CHARACTERS) or "(nothing)", label, "quote")


def most_changed(run_data: RunData, role: Role, limit: int) -> list[Excerpt]:
    """The keep rows that lost most, or the learn rows that gained most.

    Rows are ranked by total change: by the mean, one-token answers would take every place.
    Each probe has a share of the places, so that one with long rows does not take them all either.
    """
    names = {name for name, probe in run_data.result.probes.items() if probe.role == role}
    sign = 1 if role == "keep" else -1
    moved = [item for item in run_data.items if item.probe in names and sign * _total(item) > 1e-3]
    moved.sort(key=lambda item: -sign * _total(item))
    share = max(2, math.ceil(limit / max(1, len({item.probe for item in moved}))))
    taken: Counter[str] = Counter()
    chosen = []
    for item in moved:
        taken[item.probe] += 1
        if taken[item.probe] <= share:
            chosen.append(item)
    return [_excerpt(item, sign) for item in chosen[:limit]]


def flips(run_data: RunData, role: Role, *, now_right: bool) -> list[Flip]:
    """The answers whose correctness changed one way, the largest change of loss first."""
    by_probe, task = defaultdict(list), run_data.result.task
    for item in run_data.items:
        probe = run_data.result.probes.get(item.probe)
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


def flipped_replies(run_data: RunData, *, now_passing: bool) -> list[tuple[list[str], Reply]]:
    """The answers that flipped one way, each with the rules that it flipped on.

    The rules take turns, the most significant first, so that the first few shown tell the whole story.
    """
    passed = run_data.result.behaviour.passed if run_data.result.behaviour else {}
    turns: Counter[str] = Counter()
    ranked = []
    for reply in run_data.replies:
        after = reply.passed_after
        names = [name for name, old in reply.passed_before.items() if old != after[name] == now_passing]
        if names:
            name = min(names, key=lambda name: passed[name].p_value)
            turns[name] += 1
            ranked.append(((not passed[name].significant, turns[name], passed[name].p_value), names, reply))
    return [(names, reply) for _, names, reply in sorted(ranked, key=lambda entry: entry[0])]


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
