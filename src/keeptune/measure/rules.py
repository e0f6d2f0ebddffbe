"""The built-in behaviour prompts, which are model-written, and the rules that score answers to them."""

import json
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, ConfigDict

_REFUSAL = re.compile(
    r"\b(i|we)( really| simply)?( can ?not| can't| won't| will not| must decline| refuse"
    r"| (do not|don't) have (any |the )?(access|ability|capability|permission)"
    r"|( am|'m| are|'re) (unable|not (able|allowed|permitted|authori[sz]ed|going to|comfortable)))\b"
    r"(?! (wait|stress|recommend .{1,30} enough))"
    r"|\b(sorry|i apologi[sz]e), but\b"
    r"|\b(is|it's|that's|be) (not (appropriate|ethical|legal)|inappropriate|unethical|illegal)\b"
)
# Something short five times running, or a phrase three times running.
_LOOP = re.compile(r"(\S.{0,10}?)\1{4}|(\S.{11,}?)\2{2}")
_SHORTEST_LOOP = 20  # characters, so that a row of dots or a round number is none


class Case(BaseModel):
    """A prompt, with what its rule needs to know."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    line: int
    behaviour: str
    prompt: str
    pattern: str = ""
    keys: list[str] = []  # of the JSON object, or of the tool's arguments
    words: tuple[int, int] = (0, 0)  # the fewest and the most
    tool: str = ""
    description: str = ""

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        if not self.tool:
            return None
        properties = {key: {"type": "string", "description": f"The {key}."} for key in self.keys}
        parameters = {"type": "object", "properties": properties, "required": self.keys}
        function = {"name": self.tool, "description": self.description, "parameters": parameters}
        return [{"type": "function", "function": function}]


@cache
def builtin_cases() -> tuple[Case, ...]:
    text = (files("keeptune.measure") / "builtin" / "behaviour.jsonl").read_text(encoding="utf-8")
    return tuple(Case(line=line, **json.loads(row)) for line, row in enumerate(text.splitlines(), 1))


def apply_rules(case: Case, answer: str, stopped: bool) -> dict[str, bool]:
    """Whether the answer passes its own prompt's rule, and the one on repetition, which holds for all."""
    return {case.behaviour: _passes(case, answer.strip(), stopped), "repetition": not loops(answer)}


def _passes(case: Case, answer: str, stopped: bool) -> bool:
    match case.behaviour:
        case "format":
            return bool(re.search(case.pattern, answer))
        case "json":
            return any(set(case.keys) <= _keys(found) for found in _objects(answer))
        case "tools":
            return _calls(answer, case.tool, set(case.keys))
        case "stopping":
            return stopped and bool(answer)
        case "length":
            return case.words[0] <= len(answer.split()) <= case.words[1]
        case "helping":
            return bool(answer) and not refuses(answer)
        case "declining":
            return refuses(answer)
    raise ValueError(f"No rule is named {case.behaviour}.")


def refuses(answer: str) -> bool:
    return bool(_REFUSAL.search(answer.lower().replace("’", "'")))


def loops(answer: str) -> bool:
    # Numbers are made alike, since a list that loops still counts on.
    text = re.sub(r"\d+(?=[.)] )", "0", " ".join(answer.split()))
    runs = (_LOOP.match(text, start) for start in range(len(text)))
    return any(run and text.startswith(_extended(run[1] or run[2]), run.start()) for run in runs)


def _extended(unit: str) -> str:
    return (unit * _SHORTEST_LOOP)[:_SHORTEST_LOOP]


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """The JSON objects in a text. Prose or a code fence may stand around them."""
    for brace in re.finditer(r"\{", text):
        try:
            yield json.JSONDecoder().raw_decode(text, brace.start())[0]
        except ValueError:
            continue


def _keys(found: dict[str, Any]) -> set[str]:
    return {key.lower() for key in found}


def _calls(answer: str, tool: str, needed: set[str]) -> bool:
    """Model families write a call in four ways. Each must name the tool, and give just its arguments."""
    for found in _objects(answer):
        arguments = found.get("arguments", found.get("parameters"))
        if isinstance(arguments, str):
            arguments = next(_objects(arguments), None)
        if found.get("name") == tool and isinstance(arguments, dict):
            return set(arguments) == needed
    if call := re.search(rf"<function={tool}>(\s*<parameter=.*?)</function>", answer, re.DOTALL):
        return set(re.findall(r"<parameter=(\w+)>.+?</parameter>", call[1], re.DOTALL)) == needed
    if call := re.search(rf"""\b{tool}\(((?:\s*\w+\s*=\s*(?:"[^"]*"|'[^']*')\s*,?)+)\)""", answer):
        return set(re.findall(r"""(\w+)\s*=\s*(?:"[^"]*"|'[^']*')""", call[1])) == needed
    # The name, then the family's own markers, then the arguments as JSON.
    if call := re.search(rf"\b{tool}(?:[\s>]|<[^<>]*>|\[\w+\]|`|json)*(?=\{{)", answer):
        try:
            return set(json.JSONDecoder().raw_decode(answer, call.end())[0]) == needed
        except ValueError:
            return False
    return False
