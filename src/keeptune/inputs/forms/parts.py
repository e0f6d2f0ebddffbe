"""What a turn holds, as a list of parts: text, reasoning, calls and results, each with or without loss."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from keeptune.inputs.forms import tools
from keeptune.inputs.forms.cells import RowFault, as_text
from keeptune.inputs.forms.fields import MEDIA, NEEDS_MEDIA, Fields
from keeptune.inputs.forms.marks import bare_name, truth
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


@dataclass(frozen=True)
class Part:
    kind: Kind
    value: Any  # text, a call, or the message of a tool
    trained: bool | None = None  # None where no mark says


def read_parts(content: Any, turn: Fields, trained: bool | None = None) -> Iterator[Part]:
    """`trained` is the mark of what holds the parts, and applies to those that have none."""
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            yield from _part(turn.within(part), trained)
        else:
            yield Part("text", as_text(part, turn.what), trained)


def thoughts(content: Any, turn: Fields, trained: bool | None) -> Iterator[Part]:
    for part in read_parts(content, turn, trained):
        yield replace(part, kind="thought") if part.kind == "text" else part


def calls(value: Any, turn: Fields, trained: bool | None) -> Iterator[Part]:
    for call in tools.objects(value, f"the tool call in {turn.what}"):
        yield Part("call", tools.read_call(turn.within(call)), trained)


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
        text = tools.as_result(content, fields.what)
    else:
        text = as_text(content, fields.what)
    about = {"name": fields.take("name", "toolname"), "tool_call_id": fields.take(*tools.CALL_ID, "id")}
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
        yield Part("text", tools.as_result(fields.take("json"), fields.what), trained)
    elif kind == "text":
        read = thoughts if truth(fields.take("thought")) else read_parts
        yield from read(fields.take("text", "value", "content", name), fields, trained)
    elif kind == "thought":
        fields.take("data")  # encrypted
        text = fields.take(name, "text", "value", "content")
        summary = fields.take("summary")
        yield from thoughts(text or summary, fields, trained)
    elif kind == "call":
        inner = fields.take(name, "value")
        yield from (
            calls(inner, fields, trained) if inner else [Part("call", tools.read_call(fields), trained)]
        )
    elif kind == "result":
        inner = fields.within(fields.take(name)) if name in fields else fields
        yield Part("result", result(inner.take("content", "response", "output", "value"), inner))
        inner.finish()
    elif given:
        raise RowFault(f"{fields.what} has a part of the unknown type {given[:40]!r}; write it as text")
    fields.finish()
