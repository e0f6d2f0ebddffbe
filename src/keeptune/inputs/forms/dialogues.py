"""Builders for conversations: chats, prompts with answers, and preference pairs."""

import re
from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from keeptune.inputs.forms import chat, parts
from keeptune.inputs.forms.cells import (
    FileFault,
    RowFault,
    as_json_data,
    as_text,
    flag,
    is_blank,
    required_text,
    structured,
)
from keeptune.inputs.forms.content import Cells
from keeptune.inputs.forms.fields import (
    LOSS_MARKERS,
    Fields,
    as_bool,
    bare_name,
    check_extra_columns,
    is_empty,
)
from keeptune.inputs.rows import Conversation, Message, Preference

Turns = list[Message]

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_PARTS_AS_JSON = re.compile(r"""\[?\s*\{\s*["'](?:text|type|parts|role)["']\s*:""")


def messages(cells: Cells) -> Conversation:
    name = cells.name("messages")
    given, ranked = chat.listed(cells.value("messages"), name), cells.value("completions")
    if isinstance(last := given[-1], Mapping) and last.get("candidates") and len(given) > 1:
        fields = Fields(given.pop(), f"the last turn of {name}", cells.ignored)
        _, ranked = fields.take("role"), fields.take("candidates")
        fields.finish()
    turns = chat.read_turns(given, name, cells.ignored)
    if not is_empty(ranked):
        return _pair(cells, turns, *_best_and_worst(cells, ranked))
    last_role = turns[-1]["role"] if turns else None
    # A pair that lacks its chosen answer must not fall back on the turns, which may be the bad ones.
    lacking = "chosen" in cells.columns and is_empty(cells.value("chosen"))
    if _is_answer(cells, "chosen") or (lacking and (last_role == "user" or _is_answer(cells, "rejected"))):
        answered = last_role == "assistant"
        return _with_rejected(
            cells, turns[: _prompt_length(turns)] if answered else turns, _answer(cells, "chosen")
        )
    if last_role == "user" and not is_empty(cells.value("continuation")):
        turns = _untrained(turns) + _answer(cells, "continuation")
    if _is_answer(cells, "rejected"):
        return _with_rejected(cells, turns[: _prompt_length(turns)], turns[_prompt_length(turns) :])
    return _conversation(cells, turns)


def prompt_and_answer(cells: Cells) -> Conversation:
    request = chat.parsed(cells.value("prompt"))
    if isinstance(request, Mapping) and "messages" in request:
        cells = _unwrapped(cells, request)
    prompt = _turns(cells, "prompt") or [{"role": "user", "content": _prompt(cells)}]
    answer = _answer(cells, "answer" if "answer" in cells.columns else "chosen")
    if "answer" in cells.columns and _is_answer(cells, "chosen") and _answer(cells, "chosen") != answer:
        raise FileFault(
            f"both {cells.name('chosen')} and {cells.name('answer')} could be the answer. "
            f"To train on the first, add {flag('answer', str(cells.columns['chosen']))}"
        )
    # The answer may repeat the prompt's turns.
    answer = answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer
    if answer[:1] and answer[0]["role"] == "assistant" and (thought := _reasoning(cells, answer[0])):
        answer[0].setdefault("reasoning_content", thought)
    if _is_answer(cells, "rejected") or "answer" not in cells.columns:
        return _with_rejected(cells, _history(cells) + prompt, answer)
    return _conversation(cells, _history(cells) + _untrained(prompt) + answer)


def pair(cells: Cells) -> Conversation:
    """Two whole conversations or texts. The prompt is their common prefix."""
    if chat.holds_turns(cells.value("chosen")):
        return _with_rejected(cells, [], _answer(cells, "chosen"))
    texts = cells.required("chosen"), cells.required("rejected")
    if all(_SPEAKER.match(text) for text in texts):
        return _pair(cells, [], *(_transcript(cells, text) for text in texts))
    # The answers start with the space before the first word that differs.
    shared = commonprefix(texts)
    words = shared.rsplit(maxsplit=1)
    prompt = shared.rstrip() if shared[-1:].isspace() else words[0] if len(words) > 1 else ""
    if not prompt:
        raise FileFault(
            f"{cells.name('chosen')} and {cells.name('rejected')} do not start with the same prompt. "
            "Put it in a column named prompt"
        )
    answers = (required_text(text[len(prompt) :], "an answer") for text in texts)
    chosen, rejected = ([{"role": "assistant", "content": answer}] for answer in answers)
    return _pair(cells, [{"role": "user", "content": prompt}], chosen, rejected)


def _conversation(cells: Cells, turns: Turns) -> Conversation:
    verdicts = (role for role in ("chosen", "rejected") if role in cells.columns)
    extra = {cells.columns[role]: cells.value(role) for role in verdicts if not _is_answer(cells, role)}
    check_extra_columns(extra, None)
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    if not answers:
        raise RowFault("there is no assistant turn to learn from; add one or remove the row")
    if not any(turn.get("train", True) for turn in answers):
        raise RowFault("none of its assistant turns has loss; add one that has, or remove the row")
    if not is_blank(system := _system(cells)):
        if turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        elif turns[0]["content"] != system:
            raise RowFault("the system column and the system turn differ; keep one of the two")
    options = parts.objects(cells.value("options"), cells.name("options"))
    given = {key: value for one in options for key, value in one.items() if value is not None}
    return Conversation(
        turns, parts.read_tools(cells.value("tools")), as_json_data(given, cells.name("options")) or None
    )


def _is_answer(cells: Cells, role: str) -> bool:
    """A column named chosen or rejected may also hold a verdict on the row's one answer."""
    value = cells.value(role)
    if is_empty(value):
        return False
    # Beside a chosen answer, "0" and "no" are answers too.
    paired = {"chosen", "rejected"} <= cells.columns.keys() and "answer" not in cells.columns
    no_mark = paired or bare_name(cells.columns[role]) not in LOSS_MARKERS
    return as_bool(value) is None or (no_mark and not isinstance(value, bool))


def _reasoning(cells: Cells, answer: Message) -> str:
    """The column may only say whether the answer reasons, or how hard."""
    if not (thought := cells.optional("reasoning")):
        return ""
    is_setting = as_bool(thought) is not None or thought.strip().casefold() in (
        "none",
        "low",
        "medium",
        "high",
    )
    return "" if is_setting or "</think>" in answer["content"] else thought


def _with_rejected(cells: Cells, prompt: Turns, chosen: Turns) -> Conversation:
    if "rejected" not in cells.columns:
        raise FileFault(
            f"there is a {cells.name('chosen')} and no 'rejected'. Add one, or name it completion"
        )
    return _pair(cells, prompt, chosen, _answer(cells, "rejected"))


def _pair(cells: Cells, prompt: Turns, chosen: Turns, rejected: Turns) -> Preference:
    chosen, rejected = _whole(prompt, chosen), _whole(prompt, rejected)
    if chosen == rejected:
        raise RowFault("the chosen answer is also the rejected one; correct or remove the row")
    differing = (at for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other)
    shared = chosen[: next(differing, min(len(chosen), len(rejected)))]
    start = max(_prompt_length(shared), len(prompt) if shared[: len(prompt)] == prompt else 0)
    whole = _conversation(cells, _untrained(chosen[:start]) + chosen[start:])
    if not any(turn["role"] == "assistant" and turn.get("train", True) for turn in rejected[start:]):
        raise RowFault("the rejected answer has no assistant turn; add one or remove the row")
    return Preference(**vars(whole), chosen_turns=len(chosen) - start, rejected=rejected[start:])


def _whole(prompt: Turns, answer: Turns) -> Turns:
    """An answer that opens with the user's turn is the whole conversation, and the prompt only repeats it."""
    if not answer or answer[0]["role"] not in ("system", "user"):
        return prompt + answer
    if answer[0] not in prompt[:1] and answer[0] in prompt:
        return prompt[: prompt.index(answer[0])] + answer
    return answer


def _best_and_worst(cells: Cells, ranked: Any) -> tuple[Turns, Turns]:
    """Gemini gives each answer a score, and Bedrock a label."""
    what, scored = "the list of answers", []
    for given in parts.objects(ranked, what):
        fields = Fields(given, what, cells.ignored)
        mark = as_text(fields.take("score", "preferencelabel"), what)
        turn = fields.take("completion") or {"role": "assistant", "content": fields.take("content")}
        fields.finish()
        with suppress(ValueError):
            score = float(mark if (said := as_bool(mark)) is None or mark[:1] == "-" else said)
            scored.append((score, chat.read_turns([turn], what, cells.ignored)))
    scored.sort(key=lambda answer: -answer[0])
    if len(scored) < 2 or scored[0][0] == scored[-1][0]:
        raise RowFault("none of its answers is preferred to another; give each a score or a preferenceLabel")
    return scored[0][1], scored[-1][1]


def _prompt_length(turns: Turns) -> int:
    """The number of turns up to and including the user's last."""
    return max((at for at, turn in enumerate(turns, 1) if turn["role"] == "user"), default=0)


def _untrained(prompt: Turns) -> Turns:
    return [turn | {"train": False} if turn["role"] == "assistant" else turn for turn in prompt]


def _transcript(cells: Cells, text: str) -> Turns:
    """Anthropic's preference data is one text, with the speakers' names in it."""
    _, *found = _SPEAKER.split(text)
    turns = [{"role": role, "content": said} for role, said in zip(found[::2], found[1::2], strict=True)]
    return chat.read_turns(turns, "a transcript", cells.ignored)


def _unwrapped(cells: Cells, request: Mapping[str, Any]) -> Cells:
    """The prompt of OpenAI's pairs is a request, with the turns and the tools."""
    fields, key = Fields(request, cells.name("prompt"), cells.ignored), cells.columns["prompt"]
    values, columns = {**cells.values, key: fields.take("messages")}, dict(cells.columns)
    if offered := fields.take("tools"):
        values["tools"], columns["tools"] = offered, "tools"
    fields.take("paralleltoolcalls")
    fields.take("toolchoice")
    fields.finish()
    return Cells(values, columns, cells.ignored)


def _system(cells: Cells) -> str:
    value, name = cells.value("system"), cells.name("system")
    if value is None:
        return ""
    if isinstance(value, str) and _PARTS_AS_JSON.match(value):
        with suppress(RowFault, FileFault):
            return _system(Cells({name: structured(value, name)}, {"system": name}, cells.ignored))
    fields = Fields(value if isinstance(value, Mapping) else {"parts": value}, name, cells.ignored)
    fields.take("role")
    text = parts.text_of(fields.take("parts", "content", "text"), fields)
    fields.finish()
    return text


def _prompt(cells: Cells) -> str:
    texts = [part for part in (cells.optional("prompt"), cells.optional("context")) if part]
    return "\n\n".join(texts) or cells.required("prompt")


def _answer(cells: Cells, role: str) -> Turns:
    return _turns(cells, role) or [{"role": "assistant", "content": cells.required(role)}]


def _turns(cells: Cells, role: str) -> Turns:
    """The turns in a prompt or answer that is itself a conversation, as TRL writes them."""
    if not chat.holds_turns(cells.value(role)):
        return []
    if role == "prompt" and cells.optional("context"):
        raise FileFault(f"{cells.name('context')} has no place beside turns. Write it into one of them")
    value = chat.parsed(cells.value(role))
    return chat.read_turns([value] if isinstance(value, Mapping) else value, cells.name(role), cells.ignored)


def _history(cells: Cells) -> Turns:
    """Earlier exchanges, which Alpaca files for LLaMA-Factory hold as [prompt, answer] pairs."""
    value, name = cells.value("history"), cells.name("history")
    pairs = [] if is_blank(value) else structured(value, name)
    if chat.holds_turns(pairs):
        return chat.read_turns(pairs, name, cells.ignored)
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(one, list | tuple) and len(one) == 2 for one in pairs
    ):
        raise RowFault(f"{name} is not a list of [prompt, answer] pairs; correct or rename it")
    texts = ([required_text(text, f"a turn of {name}") for text in one] for one in pairs)
    return [turn for prompt, answer in texts for turn in Conversation.of(prompt, answer).messages]
