"""Turns, as any of the usual tools writes them, in the one shape that chat templates take."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from keeptune.inputs.forms import parts
from keeptune.inputs.forms.cells import FileFault, RowFault, as_text, is_blank, structured
from keeptune.inputs.forms.fields import Fields, bare_name, is_empty
from keeptune.inputs.forms.parts import Part
from keeptune.inputs.rows import Message

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(
        ["tool", "function", "observation", "functionresponse", "toolresponse", "ipython"], "tool"
    ),
    **dict.fromkeys(["functioncall", "toolcall"], "call"),
}
_ROLE_KEYS = "role", "from", "author"
_CONTENT_KEYS = "content", "value", "text", "parts", "refusal"
# LLaMA-Factory writes a call's reasoning before it.
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
# OpenAI's Responses list these among the turns, with no role.
_ITEMS = "function_call", "function_call_output", "reasoning"
_TURNS_AS_JSON = re.compile(r"""\s*\[?\s*\{\s*["'](?:role|content|from|parts|author|messages)["']\s*:""")


@dataclass
class _Turn:
    role: str
    what: str
    parts: list[Part]
    name: str = ""


def listed(value: Any, what: str) -> list[Any]:
    turns = [] if is_blank(value) else structured(value, what)
    if not isinstance(turns, list | tuple):
        raise RowFault(f'{what} is not a list of turns; write [{{"role": ..., "content": ...}}, ...]')
    if not turns:
        raise RowFault(f"{what} is empty; fill it in or remove the row")
    return list(turns)


def parsed(value: Any) -> Any:
    """Parse a cell that holds turns as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and _TURNS_AS_JSON.match(value):
        with suppress(RowFault):
            return structured(value, "")
    return value


def holds_turns(value: Any) -> bool:
    first = parsed(value)
    first = first[0] if isinstance(first, list | tuple) and first else first
    if not isinstance(first, Mapping):
        return False
    named = {bare_name(key): item for key, item in first.items()}
    roles = [bare_name(role) for role in map(named.get, _ROLE_KEYS) if isinstance(role, str)]
    if isinstance(value, str):
        # An answer may be JSON that has a role of another kind, such as an account's.
        return bool(_ROLES.keys() & roles and named.keys() & {*_CONTENT_KEYS, "toolcalls"})
    return bool(roles) or first.get("type") in _ITEMS or "parts" in named


def read_turns(value: Any, what: str, ignored: frozenset[str] = frozenset()) -> list[Message]:
    turns: list[_Turn] = []
    for number, given in enumerate(listed(value, what), 1):
        for turn in _turns(given, f"turn {number} of {what}", ignored):
            if turns and _continues(turns[-1], turn):
                turns[-1].parts += turn.parts
            else:
                turns.append(turn)
    messages = (message for turn in turns for message in _messages(turn))
    return [
        message for message in messages if message["role"] != "system" or not is_blank(message["content"])
    ]


def _turns(given: Any, what: str, ignored: frozenset[str]) -> Iterator[_Turn]:
    if not isinstance(given, Mapping):
        raise RowFault(f'{what} is not an object; write {{"role": ..., "content": ...}}')
    fields = Fields(given, what, ignored)
    # Gemini takes a turn with no role for the user's.
    spelled = as_text(fields.take(*_ROLE_KEYS), what) or "user" * ("parts" in fields)
    if not spelled and given.get("type") in _ITEMS:
        yield _Turn("assistant", what, list(parts.read_parts(given, fields)))
        return
    if not spelled and "assistant" in fields:
        # ms-swift's ShareGPT has a whole exchange in one object.
        prompt = list(parts.read_parts(fields.take("human", "user"), fields))
        yield _Turn("user", what, prompt)
        answer = parts.read_parts(fields.take("assistant"), fields, fields.trained(None))
        yield _Turn("assistant", what, list(answer))
    elif role := _ROLES.get(bare_name(spelled)):
        found = list(_contents(role, fields))
        yield _Turn("assistant" if role == "call" else role, what, found, as_text(fields.take("name"), what))
    else:
        raise RowFault(f"{what} has no known role; use system, user, assistant or tool")
    if given.get("type") in ("message", "text"):
        fields.take("type")
    fields.finish()


def _contents(role: str, fields: Fields) -> Iterator[Part]:
    trained, content = fields.trained(None), fields.take(*_CONTENT_KEYS)
    # In OpenAI's Harmony format, reasoning is a message in a channel of its own.
    if bare_name(as_text(fields.take("channel"), fields.what)) == "analysis" and role == "assistant":
        yield from parts.thoughts(content, fields, trained)
        yield from parts.calls(fields.take("toolcalls"), fields, trained)
    elif role == "call":
        if isinstance(content, str) and (tagged := _THOUGHT.match(content)):
            yield from parts.thoughts(tagged[1].strip(), fields, trained)
            content = content[tagged.end() :]
        yield from parts.calls(content, fields, trained)
    elif role == "tool" and not _holds_results(content):
        yield Part("result", parts.result(content, fields))
    else:
        thought = fields.take("reasoningcontent", "reasoning", "thinking")
        if not is_empty(thought):
            fields.take("reasoningdetails")  # the same again, in pieces
            yield from parts.thoughts(thought, fields, trained)
        if not is_empty(detail := fields.take("traindetail", "trainingdetail")):
            yield from _parts_from_ranges(content, detail, fields)
        elif content is not None:
            yield from parts.read_parts(content, fields, trained)
        yield from parts.calls(fields.take("toolcalls", "functioncall"), fields, trained)


def _holds_results(content: Any) -> bool:
    first = content[0] if isinstance(content, list | tuple) and content else None
    names = [first.get("type"), *first] if isinstance(first, Mapping) else []
    return any(parts.KINDS.get(bare_name(str(name))) == "result" for name in names)


def _parts_from_ranges(content: Any, detail: Any, turn: Fields) -> Iterator[Part]:
    """Axolotl marks ranges of characters, their ends included. What no range covers has no loss."""
    fault = RowFault(
        f"the train_detail of {turn.what} is not a list of ranges of its text, in order; correct it"
    )
    if not isinstance(content, str) or not isinstance(detail, list | tuple):
        raise fault
    done = 0
    for fields in map(turn.within, detail):
        ends = [as_text(fields.take(name), turn.what) for name in ("beginoffset", "endoffset")]
        start, last = (int(end) if re.fullmatch("[0-9]{1,9}", end) else -1 for end in ends)
        if not done <= start <= last:
            raise fault
        yield Part("text", as_text(content[done:start], turn.what), False)
        done = last + 1
        yield Part("text", as_text(content[start:done], turn.what), fields.trained(True))
        fields.finish()
    yield Part("text", as_text(content[done:], turn.what), False)


def _continues(earlier: _Turn, turn: _Turn) -> bool:
    """Some tools give each call, and the reasoning, a message of its own. To the model they are one turn."""
    if earlier.role != "assistant" or turn.role != "assistant":
        return False
    before, kinds = ([part.kind for part in one if part.value] for one in (earlier.parts[-1:], turn.parts))
    if before == ["thought"]:
        return "result" not in kinds
    if before in ([], ["result"]) or set(kinds) != {"call"}:
        return False
    return (earlier.parts[-1].trained is False) == (turn.parts[-1].trained is False)


def _messages(turn: _Turn) -> Iterator[Message]:
    """Anthropic, Gemini and Bedrock put a tool's result among the parts of the user's turn."""
    runs = [list(run) for _, run in groupby(turn.parts, key=lambda part: part.kind == "result")]
    for run in runs or [[]]:
        if run and run[0].kind == "result":
            yield from (part.value for part in run)
        elif len(runs) < 2 or not all(is_blank(part.value) for part in run):
            yield _message(turn, run)


def _message(turn: _Turn, found: Sequence[Part]) -> Message:
    texts, thoughts, calls = (
        [part for part in found if part.kind == kind] for kind in ("text", "thought", "call")
    )
    message: Message = {"role": turn.role, "content": "".join(part.value for part in texts)}
    if turn.name:
        message["name"] = turn.name
    if turn.role in ("user", "assistant") and is_blank(message["content"]) and not calls:
        raise RowFault(f"{turn.what} ({turn.role}) is empty; fill it in or remove the row")
    if turn.role != "assistant":
        if calls or thoughts:
            raise RowFault(f"{turn.what} has a call or reasoning, but is not the assistant's; move it")
        if any(part.trained for part in found):
            raise FileFault(
                f"{turn.what} is marked to be trained on ('train', 'loss' or 'weight'), but only the "
                f"assistant's turns can be. Remove the marks from {turn.role} turns"
            )
        return message
    if not is_blank(thought := "".join(part.value for part in thoughts)):
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [part.value for part in calls]
    if all(part.trained is False for part in found if not is_blank(part.value)):
        return message | {"train": False}
    if any(part.trained is False for part in calls):
        raise RowFault(
            f"{turn.what} has a call without loss beside parts with loss; mark the whole turn alike"
        )
    spans = {"content": _untrained(texts), "reasoning_content": _untrained(thoughts)}
    masked = {field: found for field, found in spans.items() if found}
    return message | {"masked": masked} if masked else message


def _untrained(found: Sequence[Part]) -> list[tuple[int, int]]:
    ends = accumulate(len(part.value) for part in found)
    return [
        (end - len(part.value), end)
        for part, end in zip(found, ends, strict=True)
        if part.trained is False and part.value
    ]
