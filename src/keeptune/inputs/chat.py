"""A conversation as text, with the character spans of all that the model must write."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from keeptune.errors import first_line
from keeptune.inputs.fitting import ASKED, TOOLS, WORD, Reads, calling, find_reads, spell_out
from keeptune.inputs.landmarks import Landmarks, Piece, Span
from keeptune.inputs.rows import Conversation, Message

# Stands in for a turn's content, to find where a template puts it. Private-use characters.
MARKER = "\ue000\ue001\ue000"

_ANSWERED: Message = {"role": "assistant", "content": "!"}
_EMPTY_THOUGHT = re.compile(r"\s*(?:<think>)?\s*</think>\s*")
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_LAST_SIGN = re.compile(r"(?:<[^<>]*>|\S)\Z")


class UnusableRow(Exception):
    """This row cannot be rendered for this model. The message is the reason."""


@dataclass(frozen=True)
class Rendered:
    """The spans are in order. A token with any of its characters in `masked` carries no loss."""

    text: str
    answers: list[Span]
    masked: list[Span] = field(default_factory=list)


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """Tokens that structure a text and are no part of it."""
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))


class Template:
    """The model's own chat template. It needs no generation tags, and need not be prefix-stable.

    A row is rendered twice, however many turns it has: once as it is, and once to find the turns' words.
    Around those, an answer starts where the template's cue to answer ends, and ends with the token that
    closes its turn. Both are learned from short trial conversations.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokens = sorted(control_tokens(tokenizer).values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, tokens)) or r"(?!)")
        self._cue = lru_cache(maxsize=256)(self._find_cue)

        answer = {"role": "assistant", "content": MARKER}
        last = self.apply([ASKED, answer]).partition(MARKER)[2].strip()
        before, _, after = self._show(Conversation([ASKED, answer, ASKED, _ANSWERED])).partition(MARKER)
        self._closes_turns = bool(self._control.search(last))  # or else the next turn's first token does
        # Some close a turn with several tokens.
        self._closing = "" if self._control.sub("", last) else _shared(last, after.lstrip())
        silent, asking = (self._show(Conversation([ASKED]), ask) for ask in (False, True))
        self._asks = asking != silent
        # How every answer's turn opens, less what is written only for the newest, such as a think tag.
        opened = _shared(asking, before) if self._asks else before
        self._header = opened[len(_shared(silent, opened)) :].lstrip()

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
        try:
            return apply(messages, tools=tools, tokenize=False, add_generation_prompt=ask, **options or {})
        except (TemplateError, TypeError, ValueError, KeyError) as error:
            raise UnusableRow(
                f"the model's chat template refuses it ({first_line(error)}); change the turns to suit it"
            ) from error

    def text(self, conversation: Conversation, ask: bool = False) -> str:
        """With reasoning, tools and calls put where this template reads them."""
        # Most rows have none of those, and are spared the trials.
        plain = not conversation.tools and all(
            turn.keys() <= {"role", "content"} and "</think>" not in turn["content"]
            for turn in conversation.messages
        )
        fitted = conversation if plain else spell_out(conversation, self._reads)
        return self.apply(fitted.messages, fitted.tools, ask, fitted.options)

    def render(self, conversation: Conversation) -> Rendered:
        messages, text = conversation.messages, self.text(conversation)
        landmarks = Landmarks(conversation, text)
        unmarked, pieces, missing = landmarks.locate(self.text(landmarks.marked))
        self._require_whole(messages, missing)
        if unmarked != text:
            raise UnusableRow(
                "the model's chat template rewrites its turns, so that its answers cannot be found; "
                "remove the template's own tags from them"
            )
        words = (piece for piece in pieces if piece.kind != "masked")
        # A template may put a tool's result in the middle of the turn that called it.
        runs = [list(run) for _, run in groupby(words, key=lambda piece: piece.turn)]
        answers, done = [], 0
        for index, run in enumerate(runs):
            if run[0].kind == "prompt":
                done = run[-1].end
                continue
            message, is_last = messages[run[0].turn], index == len(runs) - 1
            start = self._start(
                conversation, text, runs[index - 1][-1] if index else None, done, run[0].start
            )
            # Loss on an empty think block that the template adds would teach the model never to think.
            if "</think>" not in message["content"] and (
                empty := _EMPTY_THOUGHT.match(text, start, run[0].start)
            ):
                start = empty.end()
            done, closed = self._end(text, run[-1], len(text) if is_last else runs[index + 1][0].start)
            if is_last and not closed:
                # Without an end token to learn, the tuned model would never stop.
                text += self._tokenizer.eos_token or ""
                done = len(text)
            if message.get("train", True):
                answers.append((start, done))
        return _without(text, answers, _masked(pieces))

    def _show(self, conversation: Conversation, ask: bool = False) -> str:
        """A trial, which the template may refuse."""
        try:
            return self.apply(conversation.messages, conversation.tools, ask, conversation.options)
        except UnusableRow:
            return ""

    @cached_property
    def _reads(self) -> Reads:
        return find_reads(self._show, str(self._tokenizer.chat_template))

    def _try(self, *turns: Message) -> str:
        return self._show(spell_out(Conversation([ASKED, *turns], TOOLS), self._reads))

    def _require_whole(self, messages: list[Message], missing: list[Piece]) -> None:
        """Templates pass over what they do not know, without a word."""
        for piece in missing:
            message, fault = messages[piece.turn], ""
            if piece.kind == "prompt":
                fault = f"leaves out {message['role']} turns; remove them"
            elif piece.kind == "call":
                fault = "leaves out a tool call; give each call a turn of its own, before its result"
            elif piece.kind == "text" and not message.get("tool_calls"):
                fault = "leaves out its answer; check the template"
            # Leaving out the reasoning of earlier turns is how such models are meant to be run,
            # and some take the text beside a call for reasoning.
            elif piece.kind == "text" and MARKER not in self._try(calling(text=MARKER)):
                fault = "leaves out the text beside a tool call; remove that text"
            elif piece.kind == "thought" and piece.turn == len(messages) - 1:
                fault = "cuts out its reasoning; save one that keeps it"
            if fault:
                raise UnusableRow(f"the model's chat template {fault}")

    def _start(self, conversation: Conversation, text: str, before: Piece | None, low: int, high: int) -> int:
        """Where the model takes over, between what came before and the first words of its answer."""
        gap, cue = text[low:high], ""
        if before and before.kind == "prompt":
            turn = conversation.messages[before.turn]
            shape = turn | {"content": MARKER + before.tail}
            cue = self._cue(json.dumps([shape, bool(conversation.tools), conversation.options]))
        cued = len(_shared(cue, gap))
        if self._header and self._header in gap:
            return low + max(cued, gap.index(self._header) + len(self._header))
        return low + cued if cue else high

    def _find_cue(self, key: str) -> str:
        """What the template writes after the words of a turn, when the model is to answer it."""
        turn, has_tools, options = json.loads(key)
        turns = [turn | {"content": turn["content"].replace(MARKER, "keeptunecue")}]
        if turn["role"] == "tool":
            turns = [ASKED, calling(turn.get("name", "f"), turn.get("tool_call_id")), *turns]
        if not self._asks:
            turns += [{"role": "assistant", "content": MARKER}, ASKED, _ANSWERED]
        try:
            text = self.text(Conversation(turns, TOOLS if has_tools else None, options), ask=True)
        except UnusableRow:
            return ""
        return text.partition("keeptunecue")[2].partition(MARKER)[0]

    def _end(self, text: str, last: Piece, limit: int) -> tuple[int, bool]:
        """Where an answer ends, and whether that is with a control token, which the next turn may bring."""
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
        """The last thing in a turn that calls a tool."""
        result = {"role": "tool", "content": "0"}
        alone, answered = (self._try(calling(), *more).partition(WORD)[2] for more in ([], [result]))
        ending = (_shared(alone, answered) if answered else alone).rstrip()
        tokens = [token for token in self._control.finditer(ending) if token.end() == len(ending)]
        sign = tokens[0] if tokens else _LAST_SIGN.search(ending)
        return sign[0] if sign else ending


def _shared(first: str, second: str) -> str:
    """How both start. Two different tags share their first characters, and those do not count."""
    start = commonprefix([first, second])
    return start if start in (first, second) else _HALF_A_TAG.sub("", start)


def render_plainly(conversation: Conversation, separator: str, end_token: str) -> Rendered:
    """For a model with no template: prompt then answer, with role names only where turns need them."""
    turns = spell_out(conversation).messages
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
    return _without("".join(parts), answers, holes)


def _masked_spans(conversation: Conversation, turns: int) -> Iterator[list[Span]]:
    """For each turn, once its reasoning and calls are written into its text."""
    yield from [[]] * (turns - len(conversation.messages))  # a system turn may be added for the tools
    for message in conversation.messages:
        if "masked" not in message:
            yield []
            continue
        landmarks = Landmarks(Conversation([message]), str(message))
        _, pieces, _ = landmarks.locate(spell_out(landmarks.marked).messages[0]["content"])
        yield _masked(pieces)


def _masked(pieces: list[Piece]) -> list[Span]:
    return [(piece.start, piece.end) for piece in pieces if piece.kind == "masked"]


def _without(text: str, answers: list[Span], holes: list[Span]) -> Rendered:
    kept, index = [], 0
    for start, end in answers:
        while index < len(holes) and holes[index][0] < end:
            kept.append((start, holes[index][0]))
            start, index = max(start, holes[index][1]), index + 1
        kept.append((start, end))
    # A space at the end of a masked part belongs to the token of the next word.
    words = [(start, start + len(text[start:end].rstrip())) for start, end in holes]
    return Rendered(text, [(start, end) for start, end in kept if start < end], words)
