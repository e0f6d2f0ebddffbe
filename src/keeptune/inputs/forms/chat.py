"""OpenAI, TRL and ShareGPT turns -> the one shape that chat templates take."""

from collections.abc import Mapping
from typing import Any

from keeptune.inputs.forms.cells import RowFault, as_json_data, as_text, is_blank, structured
from keeptune.inputs.rows import Conversation

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_turns(value: Any, what: str) -> list[Message]:
    turns = [] if is_blank(value) else structured(value, what)
    if not isinstance(turns, list | tuple):
        raise RowFault(f'{what} is not a list of turns; write [{{"role": ..., "content": ...}}, ...]')
    if not turns:
        raise RowFault(f"{what} is empty; fill it in or remove the row")
    return [_message(turn, f"turn {number} of {what}") for number, turn in enumerate(turns, 1)]


def conversation(messages: list[Message], system: str, tools: Any) -> Conversation:
    messages = [turn for turn in messages if turn["role"] != "system" or not is_blank(turn["content"])]
    if not any(turn["role"] == "assistant" for turn in messages):
        raise RowFault("there is no assistant turn to learn from; add one or remove the row")
    if not is_blank(system):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            raise RowFault("the system column and the system turn differ; keep one of the two")
    return Conversation(messages, _tools(tools))


def _message(turn: Any, what: str) -> Message:
    if not isinstance(turn, Mapping):
        raise RowFault(f'{what} is not an object; write {{"role": ..., "content": ...}}')
    fields = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    role = _ROLES.get(as_text(fields.get("role", fields.get("from")), what).strip().lower())
    if role is None:
        raise RowFault(f"{what} has no known role; use system, user, assistant or tool")
    content = fields.get("content", fields.get("value", fields.get("text")))
    if role == "call":
        if not (calls := _calls(content, what)):
            raise RowFault(f"{what} (a tool call) is empty; fill it in or remove the row")
        return {"role": "assistant", "content": "", "tool_calls": calls}

    message: Message = {"role": role, "content": _content(content, what)}
    if role == "assistant":
        if as_text(fields.get("weight"), what) in ("0", "0.0"):
            raise RowFault(f"{what} has weight 0, but every assistant turn is trained on; remove the turn")
        if as_text(fields.get("train"), what).lower() == "false":
            raise RowFault(
                f"{what} has train: false, but every assistant turn is trained on; remove the turn"
            )
        reasoning = fields.get("reasoning_content", fields.get("reasoning", fields.get("thinking")))
        if not is_blank(reasoning):
            message["reasoning_content"] = as_text(reasoning, what)
        if calls := _calls(fields.get("tool_calls", fields.get("function_call")), what):
            message["tool_calls"] = calls
    if role in ("user", "assistant") and is_blank(message["content"]) and "tool_calls" not in message:
        raise RowFault(f"{what} ({role}) is empty; fill it in or remove the row")
    return message


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list | tuple):
        return as_text(content, what)
    texts = []
    for part in content:
        if isinstance(part, Mapping):
            if (part.get("type") or "text") not in _TEXT_PARTS or part.get("text") is None:
                raise RowFault(f"{what} has a part that is not text, such as an image; remove that part")
            part = part["text"]
        texts.append(as_text(part, what))
    return "".join(texts)


def _objects(value: Any, what: str) -> list[Mapping[str, Any]]:
    """Tools and tool calls come as one object or a list, each perhaps as a JSON string."""
    parsed = None if is_blank(value) else structured(value, what)
    if parsed is None:
        return []
    objects = [structured(item, what) for item in parsed] if isinstance(parsed, list | tuple) else [parsed]
    if not all(isinstance(item, Mapping) for item in objects):
        raise RowFault(f"{what} is not a JSON object or a list of them; correct it")
    return objects


def _function(item: Mapping[str, Any], what: str) -> Mapping[str, Any]:
    function = item.get("function") or item
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RowFault(f"{what} has a function with no name; add one")
    return function


def _calls(value: Any, turn: str) -> list[Message]:
    what = f"the tool call in {turn}"
    calls = []
    for item in _objects(value, what):
        function = _function(item, what)
        given = function.get("arguments", function.get("parameters"))
        arguments = {} if is_blank(given) else structured(given, what)
        if not isinstance(arguments, Mapping):
            raise RowFault(f"the arguments of {what} are not a JSON object; correct them")
        call = {"name": function["name"], "arguments": arguments}
        calls.append({"type": "function", "function": as_json_data(call, what)})
    return calls


def _tools(value: Any) -> list[Message] | None:
    what = "the list of tools"
    functions = [as_json_data(_function(item, what), what) for item in _objects(value, what)]
    return [{"type": "function", "function": function} for function in functions] or None
