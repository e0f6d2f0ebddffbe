"""Giving a chat template reasoning, tools and calls in the fields that it reads, or else as text."""

import json
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, product

from keeptune.inputs.rows import Conversation, Message

WORD = "keeptunesample"  # plain letters, which no template escapes
ASKED: Message = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "keeptunetool", "parameters": _SCHEMA}}
]
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class Reads:
    """What a template takes. By default, nothing but roles and their text."""

    reasoning: str | None = None  # the field
    think_tags: bool = True  # whether reasoning may stay between tags in an answer's text
    tools: bool = False
    calls: bool = False
    arguments_as_text: bool = False
    no_text_as_none: bool = False
    needs_ids: bool = False
    short_ids: bool = False  # Mistral's templates take nine letters and digits only


_TEXT_ALONE = Reads()


def calling(name: str = WORD, call_id: str | None = "abcdefghi", text: str = "") -> Message:
    """A turn that calls a tool, to try a template with."""
    call = {"type": "function", "function": {"name": name, "arguments": {"a": WORD}}}
    return {"role": "assistant", "content": text, "tool_calls": [call | ({"id": call_id} if call_id else {})]}


def find_reads(show: Callable[[Conversation], str], source: str) -> Reads:
    """Try the template, since a name in its source may be anything. `show` gives "" for what it refuses."""

    def shows(turn: Message, reads: Reads) -> int:
        """How much of a call it shows: its name, and its arguments."""
        text = show(spell_out(Conversation([ASKED, turn], TOOLS), reads))
        # A template that expects the arguments as text prints an object as Python would.
        return 0 if "{'a': " in text else text.count(WORD)

    plain = Reads(tools="keeptunetool" in show(Conversation([ASKED], TOOLS)))
    ways = (
        replace(plain, calls=True, arguments_as_text=as_text, no_text_as_none=as_none)
        for as_text, as_none in product([False, True], repeat=2)
    )
    best = max(ways, key=lambda way: shows(calling(), way))
    reads = best if shows(calling(), best) else plain
    reads = replace(
        reads,
        needs_ids=reads.calls and not shows(calling(call_id=None), reads),
        short_ids=reads.calls and not shows(calling(call_id="call_1"), reads),
    )
    # Some show reasoning only before a call.
    for turn, field in product(
        [{"role": "assistant", "content": "!"}, calling()], ["reasoning_content", "thinking", "reasoning"]
    ):
        thoughtful = Conversation([ASKED, turn | {"reasoning_content": "keeptunethought"}])
        if "keeptunethought" in show(spell_out(thoughtful, replace(reads, reasoning=field))):
            return replace(reads, reasoning=field, think_tags="</think>" in source or "tool_calls" in turn)
    return reads


def spell_out(conversation: Conversation, reads: Reads = _TEXT_ALONE) -> Conversation:
    """The conversation as such a template must be given it, so that it silently leaves nothing out."""
    messages = [dict(message) for message in conversation.messages]
    if reads.calls:
        _link_results(messages, reads)
    for message in messages:
        if message["role"] == "assistant":
            _place_reasoning(message, reads)
            _place_calls(message, reads)
    tools = conversation.tools or None
    if tools and not reads.tools:
        listing, tools = f"<tools>{_json(tools)}</tools>", None
        if messages[0]["role"] == "system":
            messages[0]["content"] += f"\n\n{listing}"
        else:
            messages.insert(0, {"role": "system", "content": listing})
    return Conversation(messages, tools, conversation.options)


def _place_reasoning(message: Message, reads: Reads) -> None:
    thought = message.pop("reasoning_content", None)
    if not thought and not reads.think_tags and (tagged := _THOUGHT.match(message["content"])):
        thought, message["content"] = tagged[1].strip(), message["content"][tagged.end() :]
    if thought and reads.reasoning:
        message[reads.reasoning] = thought
    elif thought:
        message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"


def _place_calls(message: Message, reads: Reads) -> None:
    if not (calls := message.pop("tool_calls", None)):
        return
    if not reads.calls:
        written = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls)
        message["content"] = "\n".join(filter(None, [message["content"], *written]))
        return
    if reads.arguments_as_text:
        functions = (call["function"] | {"arguments": _json(call["function"]["arguments"])} for call in calls)
        calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    message["tool_calls"] = calls
    if reads.no_text_as_none:
        message["content"] = message["content"] or None


def _link_results(messages: list[Message], reads: Reads) -> None:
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
                missing = "id" not in call and (reads.needs_ids or len(calls) > 1)
                if missing or (reads.short_ids and not _SHORT_ID.fullmatch(call.get("id", ""))):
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
