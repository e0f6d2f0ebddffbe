"""Putting reasoning, tools and tool calls in the fields that a chat template reads, or else in the text."""

import json
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, product

from keeptune.inputs.rows import Conversation, Message

TRIAL_WORD = "keeptunesample"  # plain letters, which no template escapes
TRIAL_PROMPT: Message = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
TRIAL_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "keeptunetool", "parameters": _SCHEMA}}
]
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class ReasoningMarks:
    """What a model writes before its reasoning, and between that and its answer."""

    opening: str
    closing: str


THINK = ReasoningMarks("<think>", "</think>")
# Some templates name their marks only to cut reasoning out, so no trial shows them.
NAMED_MARKS = THINK, ReasoningMarks("<|channel>thought", "<channel|>"), ReasoningMarks("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class TemplateSupport:
    """The message fields that a template renders. By default, only roles and their text."""

    reasoning: str | None = None  # the name of the field that it reads reasoning from
    think_tags: bool = True  # whether reasoning may stay between tags in an answer's text
    tools: bool = False
    calls: bool = False
    arguments_as_text: bool = False
    no_text_as_none: bool = False
    needs_ids: bool = False
    short_ids: bool = False  # Mistral's templates take nine letters and digits only


_TEXT_ALONE = TemplateSupport()


def trial_call(name: str = TRIAL_WORD, call_id: str | None = "abcdefghi", text: str = "") -> Message:
    """An assistant turn that calls a tool, for probing a template."""
    call = {"type": "function", "function": {"name": name, "arguments": {"a": TRIAL_WORD}}}
    return {"role": "assistant", "content": text, "tool_calls": [call | ({"id": call_id} if call_id else {})]}


def detect_support(show: Callable[[Conversation], str], source: str) -> TemplateSupport:
    """Render trial conversations, since the source proves little. `show` returns "" for a refused one."""

    def shows(turn: Message, support: TemplateSupport) -> int:
        """How many of a call's name and its one argument are rendered."""
        text = show(adapt_conversation(Conversation([TRIAL_PROMPT, turn], TRIAL_TOOLS), support))
        # A template that expects the arguments as text prints an object as Python would.
        return 0 if "{'a': " in text else text.count(TRIAL_WORD)

    plain = TemplateSupport(tools="keeptunetool" in show(Conversation([TRIAL_PROMPT], TRIAL_TOOLS)))
    ways = (
        replace(plain, calls=True, arguments_as_text=as_text, no_text_as_none=as_none)
        for as_text, as_none in product([False, True], repeat=2)
    )
    best = max(ways, key=lambda way: shows(trial_call(), way))
    support = best if shows(trial_call(), best) else plain
    support = replace(
        support,
        needs_ids=support.calls and not shows(trial_call(call_id=None), support),
        short_ids=support.calls and not shows(trial_call(call_id="call_1"), support),
    )
    # Some templates render reasoning only before a call.
    for turn, field in product(
        [{"role": "assistant", "content": "!"}, trial_call()], ["reasoning_content", "thinking", "reasoning"]
    ):
        thoughtful = Conversation([TRIAL_PROMPT, turn | {"reasoning_content": "keeptunethought"}])
        if "keeptunethought" in show(adapt_conversation(thoughtful, replace(support, reasoning=field))):
            return replace(support, reasoning=field, think_tags="</think>" in source or "tool_calls" in turn)
    return support


def adapt_conversation(conversation: Conversation, support: TemplateSupport = _TEXT_ALONE) -> Conversation:
    """Rewrite a conversation so that a template with this support drops none of it."""
    messages = [dict(message) for message in conversation.messages]
    if support.calls:
        _link_results(messages, support)
    for message in messages:
        if message["role"] == "assistant":
            _place_reasoning(message, support)
            _place_calls(message, support)
    tools = conversation.tools or None
    if tools and not support.tools:
        listing, tools = f"<tools>{_json(tools)}</tools>", None
        if messages[0]["role"] == "system":
            messages[0]["content"] += f"\n\n{listing}"
        else:
            messages.insert(0, {"role": "system", "content": listing})
    return Conversation(messages, tools, conversation.options)


def _place_reasoning(message: Message, support: TemplateSupport) -> None:
    thought = message.pop("reasoning_content", None)
    if not thought and not support.think_tags and (tagged := _THOUGHT.match(message["content"])):
        thought, message["content"] = tagged[1].strip(), message["content"][tagged.end() :]
    if thought and support.reasoning:
        message[support.reasoning] = thought
    elif thought:
        message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"


def _place_calls(message: Message, support: TemplateSupport) -> None:
    if not (calls := message.pop("tool_calls", None)):
        return
    if not support.calls:
        written = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls)
        message["content"] = "\n".join(filter(None, [message["content"], *written]))
        return
    if support.arguments_as_text:
        functions = (call["function"] | {"arguments": _json(call["function"]["arguments"])} for call in calls)
        calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    message["tool_calls"] = calls
    if support.no_text_as_none:
        message["content"] = message["content"] or None


def _link_results(messages: list[Message], support: TemplateSupport) -> None:
    """Give each result its call's name and id. One that has no id answers the next call in order."""
    numbers = count(1)
    by_id: dict[str | None, Message] = {}
    waiting: deque[Message] = deque()
    for message in messages:
        if message.get("tool_calls"):
            message["tool_calls"] = calls = [dict(call) for call in message["tool_calls"]]
            by_id, waiting = {call["id"]: call for call in calls if "id" in call}, deque(calls)
            for call in calls:
                # Without ids, templates take every result for the last call's.
                missing = "id" not in call and (support.needs_ids or len(calls) > 1)
                if missing or (support.short_ids and not _SHORT_ID.fullmatch(call.get("id", ""))):
                    call["id"] = f"call{next(numbers):05}"
        elif message["role"] == "tool" and waiting:
            call = by_id.get(message.get("tool_call_id")) or next(
                (call for call in waiting if call["function"]["name"] == message.get("name")), waiting[0]
            )
            if call in waiting:
                waiting.remove(call)
            message.setdefault("name", call["function"]["name"])
            if "id" in call:
                message["tool_call_id"] = call["id"]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
