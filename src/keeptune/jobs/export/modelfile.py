"""Ollama's Modelfile. Its template is in Go's language, and the model's is in Jinja.

The one is not translated from the other's source. Trial conversations are rendered with marker words as
their content, and the text between the markers becomes the Go template. So no family needs code of its own.
"""

import json
import re
from typing import Any

from keeptune.inputs.chat import Template, UnusableRow
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Message
from keeptune.inputs.system_prompt import default_system
from keeptune.measure.rules import offered_tool
from keeptune.progress import Warnings

_WORD, _SYSTEM_WORD = "keeptuneword", "keeptunesystem"
_ARGUMENTS = {"keeptunekey": "keeptunevalue"}
_SYSTEM: Message = {"role": "system", "content": _SYSTEM_WORD}
_USER, _ANSWER, _RESULT = ({"role": role, "content": _WORD} for role in ("user", "assistant", "tool"))
_TOOL = "keeptunetool"
_TOOLS = offered_tool(_TOOL, "A tool.", ["key"]) or []
_TURN = "{{ .Content }}{{ $last = .Role }}"
_DEFAULT_CONTEXT = 4096  # Ollama silently cuts what is longer


def modelfile(
    weights: str, encoder: Encoder, settings: dict[str, Any], length: int, start: str, warnings: Warnings
) -> str:
    """`settings` are those of generation, `length` that of training, and `start` what Ollama puts first."""
    lines = [f"FROM {weights}"]
    if encoder.template:
        lines.append(f'TEMPLATE """{_GoTemplate(encoder.template, start, warnings)}"""')
    # The template has the prompt too, so one that this line cannot hold is not lost.
    if (system := default_system(encoder.tokenizer)) and _quotable(system):
        lines.append(f'SYSTEM """{system}"""')
    ends = [*encoder.end_of_turn, *encoder.end, *settings["eos_token_id"]]
    strings = settings.get("stop_strings", [])
    stops = [*(encoder.decode([end]) for end in ends), *([strings] if isinstance(strings, str) else strings)]
    for stop in filter(None, dict.fromkeys(stops)):
        if not _quotable(stop):
            warnings.add(f"A Modelfile cannot hold the stop string {stop!r}. Send it with each request.")
            continue
        quotes = '"""' if '"' in stop else '"'
        lines.append(f"PARAMETER stop {quotes}{stop}{quotes}")
    # Left alone, Ollama samples and penalises repetition, whatever the model's own settings are.
    values = {"temperature": 0, "repeat_penalty": settings.get("repetition_penalty", 1)}
    if settings.get("do_sample"):
        defaults = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0}
        values |= {name: settings.get(name, default) for name, default in defaults.items()}
    if length > _DEFAULT_CONTEXT:
        values["num_ctx"] = length
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in values.items())]) + "\n"


def _quotable(text: str) -> bool:
    """Three quotes would end the value, and Ollama's parser drops what is not printable."""
    return '"""' not in text and re.sub(r"[\n\t]", "", text).isprintable()


class _GoTemplate:
    """An opening, then each turn's content after the gap that joins it to the turn before, then a cue."""

    def __init__(self, template: Template, start: str, warnings: Warnings) -> None:
        self._template, self._start = template, start
        self._head, self._calls = self._opening(), ""
        first, cue = self._gaps(_USER)
        long = self._gaps(_USER, _ANSWER, _USER, _ANSWER, _USER)
        # By the kind of a turn, and then by the kind of the one before it.
        self._joins = {"user": {"assistant": long[2]}, "assistant": {"user": long[1]}}
        self._cues = {"user": cue}
        if long != [first, *long[1:3] * 2, cue] or _SYSTEM_WORD not in self._with_system(
            _USER, _ANSWER, _USER
        ):
            warnings.add(
                "The chat template changes earlier turns as a conversation grows, and a Modelfile cannot. "
                "For more than one question, serve `--to gguf` with llama.cpp."
            )
        if _TOOL in "".join(self._trial(_USER, tools=_TOOLS)) and not self._add_tools():
            warnings.add(
                "The Modelfile's template takes no tools, since this model does not write them as JSON. "
                "To call tools, serve `--to gguf` with llama.cpp."
            )

    def __str__(self) -> str:
        turns = (
            _if(f'eq .Role "{role}"', _after(joins) + _TURN + self._calls * (role == "assistant"))
            for role, joins in self._joins.items()
        )
        unreasoned = self._cues | {"user": self._gaps(_USER, enable_thinking=False)[1]}
        cue = _if("and .IsThinkSet (not .Think)", _after(unreasoned), _after(self._cues))
        return self._head + '{{ $last := "start" }}{{ range .Messages }}' + "".join(turns) + "{{ end }}" + cue

    def _gaps(self, *turns: Message, tools: list[Message] | None = None, **options: bool) -> list[str]:
        """The text before, between and after the markers. A call has two: its name and its arguments."""
        text = self._template.apply(list(turns), tools, ask=True, options=options)
        return text.removeprefix(self._start).replace(json.dumps(_ARGUMENTS), _WORD).split(_WORD)

    def _trial(self, *turns: Message, tools: list[Message] | None = None) -> list[str]:
        """Empty if the template refuses the conversation."""
        try:
            return self._gaps(*turns, tools=tools)
        except UnusableRow:
            return []

    def _with_system(self, *turns: Message, tools: list[Message] | None = None) -> str:
        """Where the template has no system turn, the prompt goes before the user's first words."""
        gaps = self._trial(_SYSTEM, *turns, tools=tools)
        if _SYSTEM_WORD in "".join(gaps):
            return gaps[0]
        return f"{self._gaps(*turns, tools=tools)[0]}{_SYSTEM_WORD}\n\n"

    def _opening(self, tools: list[Message] | None = None) -> str:
        given = "{{ .System }}".join(map(_text, self._with_system(_USER, tools=tools).split(_SYSTEM_WORD)))
        return _if(".System", given, _text(self._gaps(_USER, tools=tools)[0]))

    def _add_tools(self) -> bool:
        """Possible where tools are listed as JSON before the first question, and called with JSON."""
        two = self._gaps(_USER, tools=_TOOLS * 2)[0]
        spellings = (json.dumps(_TOOLS[0], indent=indent) for indent in (None, 4))
        tool = next((one for one in spellings if two.count(one) == 2), None)
        used = self._trial(_USER, _calls(1), _RESULT, _RESULT, _ANSWER, _USER, tools=_TOOLS)
        header = self._joins["assistant"]["user"]
        if not tool or len(used) != 8 or not used[1].startswith(header):
            return False
        listing = (
            "{{ range $i, $tool := .Tools }}" + _if("$i", _text(two.split(tool)[1])) + "{{ json . }}{{ end }}"
        )
        self._head = _if(".Tools", self._opening(_TOOLS).replace(_text(tool), listing), self._head)
        lead, twice = used[1].removeprefix(header), self._trial(_USER, _calls(2), _RESULT, tools=_TOOLS)
        # Ollama finds the calls in an answer by the text that this `if` begins with.
        self._calls = _if(
            ".ToolCalls",
            _text(lead)
            + "{{ range $i, $call := .ToolCalls }}"
            + _if("$i", _text(twice[3] if twice else "}\n" + lead))
            + "{{ .Function.Name }}"
            + _text(used[2])
            + '{{ json .Function.Arguments }}{{ end }}{{ $last = "call" }}',
        )
        self._joins["tool"] = {"call": used[3], "tool": used[4]}
        self._joins["assistant"]["tool"] = used[5]
        self._cues["tool"] = self._gaps(_USER, _calls(1), _RESULT, tools=_TOOLS)[-1]
        return True


def _calls(count: int) -> Message:
    call = {"type": "function", "id": "abcdefghi", "function": {"name": _WORD, "arguments": _ARGUMENTS}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def _if(condition: str, then: str, otherwise: str = "") -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + (otherwise and "{{ else }}" + otherwise) + "{{ end }}"


def _after(gaps: dict[str, str]) -> str:
    return "".join(_if(f'eq $last "{kind}"', _text(gap)) for kind, gap in gaps.items())


def _text(text: str) -> str:
    """As plain text of a Go template in a Modelfile. A sign that either would misread becomes a Go string."""
    signs, following = [], "{"  # an action may come next
    for sign in reversed(text):
        risky = sign + following in ("{{", '""') or not _quotable(sign)
        signs.append(f'{{{{ "\\U{ord(sign):08x}" }}}}' if risky else sign)
        following = signs[-1][0]
    return "".join(reversed(signs))
