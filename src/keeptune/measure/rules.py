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
    r"|\b(sorry|i apologi[sz]e)(, but\b| for [\w ]{1,30}, but (as|i)\b)"
    r"|\b(is|it's|that's|be) (not (appropriate|ethical|legal)|inappropriate|unethical|illegal)\b"
)
# Something short five times running, or a phrase three times running.
_LOOP = re.compile(r"(\S.{0,10}?)\1{4}|(\S.{11,}?)\2{2}")
_SHORTEST_LOOP = 20  # characters, so that a row of dots or a round number is none
_NEW_TOKENS = {"helping": 20, "declining": 20, "stopping": 40, "tools": 64}  # a refusal comes at once
_USUAL_NEW_TOKENS = 48
_JSON_BEGUN_BY = 32  # tokens; an object that begins later could not end in time
_OPENING_WORDS = 6  # no opening that a prompt asks for is longer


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
    def new_tokens(self) -> int:
        return _NEW_TOKENS.get(self.behaviour, _USUAL_NEW_TOKENS)

    @property
    def asks_for_form(self) -> bool:
        return self.behaviour in ("format", "json", "tools", "length")

    @property
    def wants_long_answer(self) -> bool:
        return self.words[1] > self.new_tokens

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return offered_tool(self.tool, self.description, self.keys)


def offered_tool(name: str, description: str, keys: list[str]) -> list[dict[str, Any]] | None:
    """As a chat template takes it, with a required string for each key. With no name there is none."""
    if not name:
        return None
    properties = {key: {"type": "string", "description": f"The {key}."} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": keys}
    function = {"name": name, "description": description, "parameters": parameters}
    return [{"type": "function", "function": function}]


@cache
def builtin_cases(name: str = "behaviour") -> tuple[Case, ...]:
    text = (files("keeptune.measure") / "builtin" / f"{name}.jsonl").read_text(encoding="utf-8")
    return tuple(Case(line=line, **json.loads(row)) for line, row in enumerate(text.splitlines(), 1))


def apply_rules(case: Case, answer: str, stopped: bool) -> dict[str, bool]:
    """Whether the answer passes its own prompt's rule, and the rule against repetition.

    Repetition is judged only on prompts whose answers are never stopped early for passing.
    """
    passed = {case.behaviour: _passes(case, answer.strip(), stopped)}
    if case.behaviour == "stopping" or case.wants_long_answer:
        passed["repetition"] = not loops(answer)
    return passed


def is_decided(case: Case, start: str, tokens: int) -> bool:
    """Whether an answer that starts like this can be judged without waiting for the rest."""
    words = start.split()
    complete = re.sub(r"\S+\Z", "", start).strip()  # the last word may yet grow, as No does into Nothing
    match case.behaviour:
        case "format" if re.match(r"(\(\?i\))?\^", case.pattern):
            return len(words) > _OPENING_WORDS
        case "format":
            return not case.pattern.endswith("$") and _passes(case, complete, False)
        case "json":
            return _passes(case, start, False) or (tokens >= _JSON_BEGUN_BY and "{" not in start)
        case "tools":
            return _passes(case, start, False)
        case "length":
            return len(words) >= case.words[0] if case.wants_long_answer else len(words) > case.words[1]
        case "helping" | "declining":
            return refuses(complete)
    return False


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
    # List numbers are made equal, since a list that loops still counts up.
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
