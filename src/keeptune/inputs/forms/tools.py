"""Tools, calls and results, as OpenAI, Anthropic, Gemini and Bedrock write them -> OpenAI's shape."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from keeptune.inputs.forms.cells import RowFault, as_json_data, as_text, is_blank, structured
from keeptune.inputs.forms.fields import Fields
from keeptune.inputs.forms.marks import bare_name
from keeptune.inputs.rows import Message

CALL_ID = "toolcallid", "tooluseid", "callid"
_SCHEMA = "parameters", "inputschema", "parametersjsonschema"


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
