"""The parts of a turn: text, reasoning, tool calls and results, each with or without loss.

Tools, calls and results in the forms of Anthropic, Gemini and Bedrock are converted to OpenAI's.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from keeptune.inputs.forms.cells import RowFault, as_json_data, as_text, is_blank, structured
from keeptune.inputs.forms.fields import MEDIA, NEEDS_MEDIA, Fields, as_bool, bare_name
from keeptune.inputs.rows import Message

Kind = Literal["text", "thought", "call", "result"]

# A part names its kind under `type`, or by the one key that it has.
KINDS: dict[str, Kind] = {
    **dict.fromkeys(["text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal"], "text"),
    **dict.fromkeys(["thinking", "reasoning", "reasoningcontent", "redactedthinking"], "thought"),
    **dict.fromkeys(["tooluse", "toolcall", "functioncall"], "call"),
    **dict.fromkeys(["toolresult", "toolresponse", "functionresponse", "functioncalloutput"], "result"),
}
_FILES = "file", "inputfile", "document", "inlinedata", "filedata"

CALL_ID = "toolcallid", "tooluseid", "callid"
_SCHEMA = "parameters", "inputschema", "parametersjsonschema"


@dataclass(frozen=True)
class Part:
    kind: Kind
    value: Any  # text, a call, or the message of a tool
    trained: bool | None = None  # None if it has no loss marker


def read_parts(content: Any, turn: Fields, trained: bool | None = None) -> Iterator[Part]:
    """`trained` is the loss marker of the enclosing turn or part, and is the default for these parts."""
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            yield from _part(turn.within(part), trained)
        else:
            yield Part("text", as_text(part, turn.what), trained)


def thoughts(content: Any, turn: Fields, trained: bool | None) -> Iterator[Part]:
    for part in read_parts(content, turn, trained):
        yield replace(part, kind="thought") if part.kind == "text" else part


def calls(value: Any, turn: Fields, trained: bool | None) -> Iterator[Part]:
    for call in objects(value, f"the tool call in {turn.what}"):
        yield Part("call", read_call(turn.within(call)), trained)


def text_of(content: Any, turn: Fields) -> str:
    parts = list(read_parts(content, turn))
    if any(part.kind != "text" for part in parts):
        raise RowFault(f"{turn.what} has a call or reasoning where only text belongs; move it")
    return "".join(part.value for part in parts)


def result(content: Any, fields: Fields) -> Message:
    """A tool's message. Its content may be text, parts or any data."""
    if isinstance(content, list | tuple) and content and all(map(_is_part, content)):
        text = text_of(content, fields)
    elif isinstance(content, list | tuple | Mapping):
        text = as_result(content, fields.what)
    else:
        text = as_text(content, fields.what)
    about = {"name": fields.take("name", "toolname"), "tool_call_id": fields.take(*CALL_ID, "id")}
    known = {key: as_text(value, fields.what) for key, value in about.items() if value}
    return {"role": "tool", "content": text, **known}


def _is_part(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    names = [bare_name(key) for key, value in item.items() if value is not None]
    kind = bare_name(str(item.get("type") or (names[0] if len(names) == 1 else "")))
    return kind in ("text", "inputtext", "outputtext", "json") or _is_media(kind)


def _is_media(kind: str) -> bool:
    return kind in _FILES or bool(MEDIA.fullmatch(kind))


def _part(fields: Fields, trained: bool | None) -> Iterator[Part]:
    trained, given = fields.trained(trained), as_text(fields.take("type"), fields.what)
    known = (name for name in fields.names() if name in KINDS or name == "json" or _is_media(name))
    name = bare_name(given) or next(known, "")
    kind = KINDS.get(name)
    if _is_media(name):
        raise RowFault(f"{fields.what} {NEEDS_MEDIA}")
    if name == "json":
        yield Part("text", as_result(fields.take("json"), fields.what), trained)
    elif kind == "text":
        read = thoughts if as_bool(fields.take("thought")) else read_parts
        yield from read(fields.take("text", "value", "content", name), fields, trained)
    elif kind == "thought":
        fields.take("data")  # encrypted
        text = fields.take(name, "text", "value", "content")
        summary = fields.take("summary")
        yield from thoughts(text or summary, fields, trained)
    elif kind == "call":
        inner = fields.take(name, "value")
        yield from (calls(inner, fields, trained) if inner else [Part("call", read_call(fields), trained)])
    elif kind == "result":
        inner = fields.within(fields.take(name)) if name in fields else fields
        yield Part("result", result(inner.take("content", "response", "output", "value"), inner))
        inner.finish()
    elif given:
        raise RowFault(f"{fields.what} has a part of the unknown type {given[:40]!r}; write it as text")
    fields.finish()


def objects(value: Any, what: str) -> list[Mapping[str, Any]]:
    """Tools and tool calls come as one object or a list, each perhaps as a JSON string."""
    parsed = None if is_blank(value) else structured(value, what)
    if parsed is None:
        return []
    found = [structured(item, what) for item in parsed] if isinstance(parsed, list | tuple) else [parsed]
    if not all(isinstance(item, Mapping) for item in found):
        raise RowFault(f"{what} is not a JSON object or a list of them; correct it")
    return found


def read_call(fields: Fields) -> Message:
    what = f"the tool call in {fields.what}"
    fields.take("type")
    call_id = as_text(fields.take(*CALL_ID, "id"), what)
    function = fields.within(fields.take("function")) if "function" in fields else fields
    name, given = function.take("name"), function.take("arguments", "parameters", "input", "args")
    if not isinstance(name, str) or is_blank(name):
        raise RowFault(f"{what} has a function with no name; add one")
    arguments = {} if is_blank(given) else structured(given, what)
    if not isinstance(arguments, Mapping):
        raise RowFault(f"the arguments of {what} are not a JSON object; correct them")
    function.finish()
    fields.finish()
    call = {"name": as_text(name, what), "arguments": as_json_data(arguments, what)}
    return {"type": "function", "function": call} | ({"id": call_id} if call_id else {})


def as_result(value: Any, what: str) -> str:
    """A result that is data, as the text that a model would be shown."""
    return json.dumps(as_json_data(value, what), ensure_ascii=False)


def read_tools(value: Any) -> list[Message] | None:
    return [{"type": "function", "function": function} for function in _functions(value)] or None


def _functions(value: Any) -> Iterator[Message]:
    what = "the list of tools"
    for item in objects(value, what):
        named = {bare_name(key): inner for key, inner in item.items() if inner is not None}
        if "name" not in named and named.keys() & {"tools", "functiondeclarations"}:
            yield from _functions(named.get("tools") or named.get("functiondeclarations"))
            continue
        if named.keys() <= {"cachepoint", "toolchoice", "functioncallingconfig"}:
            continue
        function = named.get("function") or named.get("toolspec") or item
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RowFault(f"{what} has a function with no name; add one")
        described = {}
        for key, inner in as_json_data(function, what).items():
            if bare_name(key) in _SCHEMA:
                described["parameters"] = (
                    inner["json"] if isinstance(inner, dict) and "json" in inner else inner
                )
            elif bare_name(key) not in ("type", "cachecontrol"):
                described[key] = inner
        yield described
