"""Rendering a conversation as text, with the character spans that carry loss."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any, Literal

from jinja2 import TemplateError

from keeptune.errors import first_line
from keeptune.inputs.rows import Conversation, Message
from keeptune.inputs.template_fields import (
    NAMED_MARKS,
    THINK,
    TRIAL_PROMPT,
    TRIAL_TOOLS,
    TRIAL_WORD,
    ReasoningMarks,
    TemplateSupport,
    adapt_conversation,
    detect_support,
    trial_call,
)

Span = tuple[int, int]
Kind = Literal["prompt", "thought", "text", "call", "masked"]

# Templates test whether a turn starts or ends with these, so the sentinels go inside them.
_OPENING = re.compile(r"\s*(?:<tool_response>\s*)?")
_CLOSINGS = "</tool_response>", "/nothink", "/no_think"

# Stands in for a turn's content, to find where a template puts it. Private-use characters.
MARKER = "\ue000\ue001\ue000"

_ANSWERED: Message = {"role": "assistant", "content": "!"}
_EMPTY_THOUGHT = re.compile(r"\s*(?:<think>)?\s*</think>\s*")
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_LAST_SIGN = re.compile(r"(?:<[^<>]*>|\S)\Z")


@dataclass(frozen=True)
class _Segment:
    """A part of one turn. A turn that is not the assistant's is one "prompt"; a "call" is its name."""

    turn: int
    kind: Kind
    tail: str = ""  # the rest of the turn's text
    start: int = -1
    end: int = -1


class _Locator:
    """Finds each segment in a rendered conversation, by rendering it again with sentinel words around them.

    Searching for the text itself would be misled by a prompt that repeats it, and by escaping. `marked` is
    the conversation with the sentinels, and `text` is its rendering without them.
    """

    def __init__(self, conversation: Conversation, text: str) -> None:
        self._word = "keeptunemark"  # plain letters, which no template escapes
        while self._word in text:
            self._word += "s"
        self._segments: list[_Segment] = []
        messages = [self._message(turn, message) for turn, message in enumerate(conversation.messages)]
        self.marked = Conversation(messages, conversation.tools, conversation.options)

    def locate(self, rendered: str) -> tuple[str, list[_Segment], list[_Segment]]:
        """The text without sentinels, its segments in order, and those that the template dropped."""
        parts = re.split(f"{self._word}([0-9]+)x", rendered)
        places: dict[int, int] = {}
        position = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            # A template may repeat a call's name above its result.
            places.setdefault(int(number), position)
        found, missing = [], []
        for index, segment in enumerate(self._segments):
            if 2 * index in places and 2 * index + 1 in places:
                found.append(replace(segment, start=places[2 * index], end=places[2 * index + 1]))
            else:
                missing.append(segment)
        return "".join(parts[::2]), sorted(found, key=lambda segment: segment.start), missing

    def _message(self, turn: int, message: Message) -> Message:
        content, masked = message["content"], message.get("masked", {})
        if message["role"] != "assistant":
            start, end = _prompt_span(content)
            words = self._wrap(content[start:end], _Segment(turn, "prompt", content[end:]))
            return message | {"content": content[:start] + words + content[end:]}
        stretches = list(_answer_spans(content, alone=not message.get("tool_calls")))
        marked = message | {"content": self._text(turn, content, stretches, masked.get("content", ()))}
        if thought := message.get("reasoning_content"):
            whole: list[tuple[Kind, Span]] = [("thought", _stripped(thought, 0, len(thought)))]
            spans = masked.get("reasoning_content", ())
            marked["reasoning_content"] = self._text(turn, thought, whole, spans)
        if calls := message.get("tool_calls"):
            names = [self._wrap(call["function"]["name"], _Segment(turn, "call")) for call in calls]
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": name}}
                for call, name in zip(calls, names, strict=True)
            ]
        return marked

    def _text(self, turn: int, text: str, stretches: list[tuple[Kind, Span]], masked: list[Span]) -> str:
        parts, done = [], 0
        for kind, (start, end) in stretches:
            inner, position = [], start
            for left, right in ((max(left, start), min(right, end)) for left, right in masked):
                if left < right:
                    inner += [text[position:left], self._wrap(text[left:right], _Segment(turn, "masked"))]
                    position = right
            parts += [
                text[done:start],
                self._wrap("".join([*inner, text[position:end]]), _Segment(turn, kind)),
            ]
            done = end
        return "".join([*parts, text[done:]])

    def _wrap(self, text: str, segment: _Segment) -> str:
        number = 2 * len(self._segments)
        self._segments.append(segment)
        return f"{self._word}{number}x{text}{self._word}{number + 1}x"


def _stripped(text: str, start: int, end: int) -> Span:
    """Templates trim white space, and a sentinel outside it would prevent that."""
    words = text[start:end].rstrip()
    return start + len(words) - len(words.lstrip()), start + len(words)


def _prompt_span(content: str) -> Span:
    words = content.rstrip()
    for closing in _CLOSINGS:
        words = words.removesuffix(closing).rstrip()
    opening = _OPENING.match(words)
    return (opening.end() if opening else 0), len(words)


def _answer_spans(content: str, alone: bool) -> Iterator[tuple[Kind, Span]]:
    """Templates cut an answer at its think tags, and may keep one side only."""
    before, closed, _ = content.partition("</think>")
    if closed and (thought := before.rpartition("<think>")[2]).strip():
        yield "thought", _stripped(content, len(before) - len(thought), len(before))
    text = content.rpartition("</think>")[2]
    if text.strip() or alone:
        yield "text", _stripped(content, len(content) - len(text), len(content))


class UnusableRow(Exception):
    """This row cannot be rendered for this model. The message is the reason."""


@dataclass(frozen=True)
class Rendered:
    """The spans are in order. A token with any of its characters in `masked` carries no loss."""

    text: str
    answers: list[Span]
    masked: list[Span] = field(default_factory=list)


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """Special tokens, which give a text its structure and are not part of it."""
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))


def reads_parts_only(tokenizer: Any, template: str | None = None) -> bool:
    """Some templates for pictures read a turn's text only from a list of parts."""
    for content in MARKER, [{"type": "text", "text": MARKER}]:
        with suppress(TemplateError, TypeError, ValueError, KeyError):
            turns = [TRIAL_PROMPT | {"content": content}]
            if MARKER in tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False):
                return content != MARKER
    return False


class Template:
    """The model's own chat template. It needs no generation tags, and need not be prefix-stable.

    A row is rendered twice, however many turns it has: once as it is, and once to locate the turns. An answer
    starts where the template's generation prompt (the cue) ends, and ends with the token that closes its
    turn. Both are found by rendering short trial conversations.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokens = sorted(control_tokens(tokenizer).values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, tokens)) or r"(?!)")
        self._cue = lru_cache(maxsize=256)(self._find_cue)
        self._in_parts = reads_parts_only(tokenizer)

        answer = {"role": "assistant", "content": MARKER}
        last = self.apply([TRIAL_PROMPT, answer]).partition(MARKER)[2].strip()
        before, _, after = self._render_trial(
            Conversation([TRIAL_PROMPT, answer, TRIAL_PROMPT, _ANSWERED])
        ).partition(MARKER)
        self._closes_turns = bool(self._control.search(last))  # or else the next turn's first token does
        # Some templates close a turn with several tokens.
        self._closing = "" if self._control.sub("", last) else _common_prefix(last, after.lstrip())
        silent, asking = (self._render_trial(Conversation([TRIAL_PROMPT]), ask) for ask in (False, True))
        self._asks = asking != silent
        # How every assistant turn opens, without what only the last one gets, such as a think tag.
        opened = _common_prefix(asking, before) if self._asks else before
        self._header = opened[len(_common_prefix(silent, opened)) :].lstrip()

    def apply(
        self,
        messages: list[Message],
        tools: list[Message] | None = None,
        ask: bool = False,
        options: dict[str, Any] | None = None,
    ) -> str:
        apply = self._tokenizer.apply_chat_template
        # A row sets the template's variables, and never how it is run.
        if options and (taken := options.keys() & {"messages", *inspect.signature(apply).parameters}):
            raise UnusableRow(f"{min(taken)!r} is not a variable of a chat template; remove it")
        if self._in_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        try:
            return apply(messages, tools=tools, tokenize=False, add_generation_prompt=ask, **options or {})
        except (TemplateError, TypeError, ValueError, KeyError) as error:
            raise UnusableRow(
                f"the model's chat template refuses it ({first_line(error)}); change the turns to suit it"
            ) from error

    def text(self, conversation: Conversation, ask: bool = False) -> str:
        """The rendering, with reasoning, tools and calls put where this template reads them."""
        # Most rows have none of those, so the template need not be probed.
        plain = not conversation.tools and all(
            turn.keys() <= {"role", "content"} and "</think>" not in turn["content"]
            for turn in conversation.messages
        )
        fitted = conversation if plain else adapt_conversation(conversation, self._support)
        return self.apply(fitted.messages, fitted.tools, ask, fitted.options)

    def render(self, conversation: Conversation) -> Rendered:
        messages, text = conversation.messages, self.text(conversation)
        locator = _Locator(conversation, text)
        unmarked, segments, missing = locator.locate(self.text(locator.marked))
        self._require_whole(messages, missing)
        if unmarked != text:
            raise UnusableRow(
                "the model's chat template rewrites its turns, so that its answers cannot be found; "
                "remove the template's own tags from them"
            )
        words = (segment for segment in segments if segment.kind != "masked")
        # A template may put a tool's result in the middle of the turn that called it.
        runs = [list(run) for _, run in groupby(words, key=lambda segment: segment.turn)]
        answers, done = [], 0
        for index, run in enumerate(runs):
            if run[0].kind == "prompt":
                done = run[-1].end
                continue
            message, is_last = messages[run[0].turn], index == len(runs) - 1
            previous = runs[index - 1][-1] if index else None
            start = self._start(conversation, text, previous, done, run[0].start)
            # Loss on an empty think block that the template adds would teach the model never to think.
            empty = _EMPTY_THOUGHT.match(text, start, run[0].start)
            if empty and "</think>" not in message["content"]:
                start = empty.end()
            done, closed = self._end(text, run[-1], len(text) if is_last else runs[index + 1][0].start)
            if is_last and not closed:
                # Without an end token to learn, the tuned model would never stop.
                text += self._tokenizer.eos_token or ""
                done = len(text)
            if message.get("train", True):
                answers.append((start, done))
        return _masked_out(text, answers, _masked(segments))

    @cached_property
    def reasoning(self) -> ReasoningMarks | None:
        """None if the template gives no sign that its model reasons."""
        options, source = self.reasoning_options, str(self._tokenizer.chat_template)
        cue = self._render_trial(Conversation([TRIAL_PROMPT], None, options), ask=True)
        for marks in NAMED_MARKS:
            if marks.closing in source or cue.rstrip().endswith(marks.opening):
                return marks
        if not self._support.reasoning:
            return None
        answer = {"role": "assistant", "content": MARKER, self._support.reasoning: TRIAL_WORD}
        text = self._render_trial(Conversation([TRIAL_PROMPT, answer], None, options))
        before, _, after = text.partition(TRIAL_WORD)
        closing, answered, _ = after.partition(MARKER)
        # Where the cue itself opens the reasoning, its last tag is the mark.
        tag = _LAST_SIGN.search(before.rstrip())
        opening = before[len(_common_prefix(cue, before)) :].strip() or (tag[0] if tag else "")
        return ReasoningMarks(opening, closing.strip()) if answered and opening and closing.strip() else None

    @cached_property
    def reasoning_options(self) -> dict[str, Any]:
        """The template's variables that turn reasoning on, where it is off by default."""
        usual, effortless = (
            self._render_trial(Conversation([TRIAL_PROMPT], None, options), ask=True)
            for options in (None, {"reasoning_effort": "none"})
        )
        effort = {"reasoning_effort": "high"} if effortless == usual else {}
        return {"enable_thinking": True, "thinking": True} | effort

    def with_think_tags(self, answer: str, lead_in: str) -> str:
        """An answer in one form for all models. `lead_in` is how this one begins when it does not reason."""
        marks = self.reasoning
        if marks is None or marks == THINK:
            return answer
        answer = answer.removeprefix(lead_in)
        if answer.lstrip().startswith(marks.opening):
            answer = THINK.opening + answer.lstrip().removeprefix(marks.opening)
        return answer.replace(marks.closing, THINK.closing, 1)

    def _render_trial(self, conversation: Conversation, ask: bool = False) -> str:
        """Empty if the template refuses the conversation."""
        try:
            return self.apply(conversation.messages, conversation.tools, ask, conversation.options)
        except UnusableRow:
            return ""

    @cached_property
    def _support(self) -> TemplateSupport:
        return detect_support(self._render_trial, str(self._tokenizer.chat_template))

    def _render_turns(self, *turns: Message) -> str:
        return self._render_trial(
            adapt_conversation(Conversation([TRIAL_PROMPT, *turns], TRIAL_TOOLS), self._support)
        )

    def _require_whole(self, messages: list[Message], missing: list[_Segment]) -> None:
        """Templates silently drop what they do not know, so refuse a row that lost a segment."""
        for segment in missing:
            message, fault = messages[segment.turn], ""
            if segment.kind == "prompt":
                fault = f"leaves out {message['role']} turns; remove them"
            elif segment.kind == "call":
                fault = "leaves out a tool call; give each call a turn of its own, before its result"
            elif segment.kind == "text" and not message.get("tool_calls"):
                fault = "leaves out its answer; check the template"
            # Reasoning models are meant to run without the reasoning of earlier turns, and some templates
            # treat the text beside a call as reasoning.
            elif segment.kind == "text" and MARKER not in self._render_turns(trial_call(text=MARKER)):
                fault = "leaves out the text beside a tool call; remove that text"
            elif segment.kind == "thought" and segment.turn == len(messages) - 1:
                fault = "cuts out its reasoning; save one that keeps it"
            if fault:
                raise UnusableRow(f"the model's chat template {fault}")

    def _start(
        self, conversation: Conversation, text: str, before: _Segment | None, low: int, high: int
    ) -> int:
        """Where the loss starts, between the end of the previous turn and the answer's first words."""
        gap, cue = text[low:high], ""
        if before and before.kind == "prompt":
            turn = conversation.messages[before.turn]
            shape = turn | {"content": MARKER + before.tail}
            cue = self._cue(json.dumps([shape, bool(conversation.tools), conversation.options]))
        cued = len(_common_prefix(cue, gap))
        if self._header and self._header in gap:
            return low + max(cued, gap.index(self._header) + len(self._header))
        return low + cued if cue else high

    def _find_cue(self, key: str) -> str:
        """The generation prompt that the template writes after this kind of turn."""
        turn, has_tools, options = json.loads(key)
        turns = [turn | {"content": turn["content"].replace(MARKER, "keeptunecue")}]
        if turn["role"] == "tool":
            turns = [TRIAL_PROMPT, trial_call(turn.get("name", "f"), turn.get("tool_call_id")), *turns]
        if not self._asks:
            turns += [{"role": "assistant", "content": MARKER}, TRIAL_PROMPT, _ANSWERED]
        try:
            text = self.text(Conversation(turns, TRIAL_TOOLS if has_tools else None, options), ask=True)
        except UnusableRow:
            return ""
        return text.partition("keeptunecue")[2].partition(MARKER)[0]

    def _end(self, text: str, last: _Segment, limit: int) -> tuple[int, bool]:
        """Where an answer ends, and whether it ends with a control token, which may open the next turn."""
        end = last.end
        if last.kind == "call":
            found = text.rfind(self._call_closing, end, limit)
            if found < 0 and limit < len(text):
                raise UnusableRow("a tool call is not followed by its result; add that, or end the row there")
            end = len(text.rstrip()) if found < 0 else found + len(self._call_closing)
            if self._closes_turns and (found < 0 or self._control.fullmatch(self._call_closing)):
                return end, True
        token = self._control.search(text, end, limit)
        if not token or (
            self._closes_turns and self._header and text.startswith(self._header, token.start())
        ):
            return end, False
        whole = text.startswith(self._closing, token.start())
        return max(token.end(), token.start() + whole * len(self._closing)), True

    @cached_property
    def _call_closing(self) -> str:
        """The text that closes a turn which calls a tool."""
        result = {"role": "tool", "content": "0"}
        alone, answered = (
            self._render_turns(trial_call(), *more).partition(TRIAL_WORD)[2] for more in ([], [result])
        )
        ending = (_common_prefix(alone, answered) if answered else alone).rstrip()
        tokens = [token for token in self._control.finditer(ending) if token.end() == len(ending)]
        sign = tokens[0] if tokens else _LAST_SIGN.search(ending)
        return sign[0] if sign else ending


def _common_prefix(first: str, second: str) -> str:
    """Without half a tag at its end, since two different tags share their first characters."""
    start = commonprefix([first, second])
    return start if start in (first, second) else _HALF_A_TAG.sub("", start)


def render_plainly(conversation: Conversation, separator: str, end_token: str) -> Rendered:
    """For a model with no template: prompt then answer, with role names only where turns need them."""
    turns = adapt_conversation(conversation).messages
    named = [turn["role"] for turn in turns if turn["role"] != "system"] != ["user", "assistant"]
    parts, answers, holes, length, last = [], [], [], 0, ""
    for turn, spans in zip(turns, _masked_spans(conversation, len(turns)), strict=True):
        role, content, lead = turn["role"], turn["content"], ""
        if named:
            lead = ("\n" if last else "") + f"{role.capitalize()}:\n"
        elif last and role != "assistant":
            lead = "\n\n"
        elif last and not last.isspace() and not content[:1].isspace():
            lead = separator
        if role == "assistant" and not content.endswith(end_token):
            content += end_token
        start = length + len(lead)
        length, last = start + len(content), content[-1:] or lead[-1:] or last
        parts += [lead, content]
        holes += [(start + left, start + right) for left, right in spans]
        if role == "assistant" and turn.get("train", True):
            answers.append((start, length))
    return _masked_out("".join(parts), answers, holes)


def _masked_spans(conversation: Conversation, turns: int) -> Iterator[list[Span]]:
    """The masked spans of each turn, once its reasoning and calls are written into its text."""
    yield from [[]] * (turns - len(conversation.messages))  # a system turn may be added for the tools
    for message in conversation.messages:
        segments: list[_Segment] = []
        if "masked" in message:
            locator = _Locator(Conversation([message]), str(message))
            _, segments, _ = locator.locate(adapt_conversation(locator.marked).messages[0]["content"])
        yield _masked(segments)


def _masked(segments: list[_Segment]) -> list[Span]:
    return [(segment.start, segment.end) for segment in segments if segment.kind == "masked"]


def _masked_out(text: str, answers: list[Span], holes: list[Span]) -> Rendered:
    kept, index = [], 0
    for start, end in answers:
        while index < len(holes) and holes[index][0] < end:
            kept.append((start, holes[index][0]))
            start, index = max(start, holes[index][1]), index + 1
        kept.append((start, end))
    # A space at the end of a masked part belongs to the token of the next word.
    words = [(start, start + len(text[start:end].rstrip())) for start, end in holes]
    return Rendered(text, [(start, end) for start, end in kept if start < end], words)
