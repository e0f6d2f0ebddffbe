"""One exchange with a tool, and one preference pair, as each of the usual tools writes them."""

import json

from keeptune.inputs.rows import Conversation, Preference

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOL = {"name": "stock", "parameters": SCHEMA}
_WITHOUT_IDS = "swift", "sharegpt"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def spoken(role, value, **more):
    return {"from": role, "value": value, **more}


def gemini_turn(role, *parts):
    return {"role": role, "parts": list(parts)}


def expected_exchange(dialect, system, prompt, item, result, thought, answer):
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
    returned = turn("tool", result)
    if dialect not in _WITHOUT_IDS:
        call["id"] = returned["tool_call_id"] = "c1"
    if dialect == "gemini":
        returned |= {"name": "stock", "content": json.dumps({"left": result}, ensure_ascii=False)}
    turns = [turn("system", system), turn("user", prompt), turn("assistant", "", tool_calls=[call]), returned]
    last = turn("assistant", answer, reasoning_content=thought)
    return Conversation([*turns, last], [{"type": "function", "function": TOOL}])


def _openai(system, prompt, item, result, thought, answer):
    function = {"name": "stock", "arguments": json.dumps({"item": item})}
    turns = [
        turn("developer", system),
        turn("user", [{"type": "text", "text": prompt}]),
        turn(
            "assistant",
            None,
            tool_calls=[{"id": "c1", "type": "function", "function": function}],
            refusal=None,
        ),
        turn("tool", result, tool_call_id="c1"),
        turn("assistant", answer, reasoning=thought, weight=1, annotations=[]),
    ]
    return {
        "messages": turns,
        "tools": [{"type": "function", "function": TOOL}],
        "parallel_tool_calls": False,
    }


def _responses(system, prompt, item, result, thought, answer):
    turns = [
        turn("system", system),
        turn("user", [{"type": "input_text", "text": prompt}], type="message"),
        {"type": "function_call", "id": "f", "call_id": "c1", "name": "stock", "arguments": {"item": item}},
        {"type": "function_call_output", "call_id": "c1", "output": result},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]},
        turn("assistant", [{"type": "output_text", "text": answer}], status="completed"),
    ]
    return {"messages": turns, "tools": [{"type": "function", **TOOL}]}


def _anthropic(system, prompt, item, result, thought, answer):
    thinking = {"type": "thinking", "thinking": thought, "signature": "x"}
    turns = [
        turn("user", prompt),
        turn("assistant", [{"type": "tool_use", "id": "c1", "name": "stock", "input": {"item": item}}]),
        turn(
            "user",
            [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": result}]}],
        ),
        turn("assistant", [thinking, {"type": "text", "text": answer}]),
    ]
    cached = {"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}
    return {"system": [cached], "messages": turns, "tools": [{"name": "stock", "input_schema": SCHEMA}]}


def _gemini(system, prompt, item, result, thought, answer):
    turns = [
        gemini_turn("user", {"text": prompt}),
        gemini_turn("model", {"functionCall": {"id": "c1", "name": "stock", "args": {"item": item}}}),
        gemini_turn(
            "user", {"functionResponse": {"id": "c1", "name": "stock", "response": {"left": result}}}
        ),
        gemini_turn("model", {"text": thought, "thought": True}, {"text": answer}),
    ]
    instruction = gemini_turn("system", {"text": system})
    return {"systemInstruction": instruction, "contents": turns, "tools": [{"functionDeclarations": [TOOL]}]}


def _bedrock(system, prompt, item, result, thought, answer):
    turns = [
        turn("user", [{"text": prompt}]),
        turn("assistant", [{"toolUse": {"toolUseId": "c1", "name": "stock", "input": {"item": item}}}]),
        turn(
            "user", [{"toolResult": {"toolUseId": "c1", "content": [{"text": result}], "status": "success"}}]
        ),
        turn("assistant", [{"reasoningContent": {"reasoningText": {"text": thought}}}, {"text": answer}]),
    ]
    tools = {"tools": [{"toolSpec": {"name": "stock", "inputSchema": {"json": SCHEMA}}}]}
    return {"schemaVersion": "2024", "system": [{"text": system}], "messages": turns, "toolConfig": tools}


def _swift(system, prompt, item, result, thought, answer):
    turns = [
        turn("system", system),
        turn("user", prompt),
        turn("tool_call", json.dumps({"name": "stock", "arguments": {"item": item}})),
        turn("tool_response", result),
        turn(
            "assistant",
            [{"type": "reasoning", "value": thought}, {"type": "text", "value": answer}],
            loss=True,
        ),
    ]
    return {"messages": turns, "tools": json.dumps([{"type": "function", "function": TOOL}])}


def _sharegpt(system, prompt, item, result, thought, answer):
    turns = [
        spoken("human", prompt, weight=0),
        spoken("function_call", json.dumps({"name": "stock", "arguments": {"item": item}})),
        spoken("observation", result),
        spoken("gpt", answer, thinking=thought),
    ]
    return {"conversations": turns, "system": system, "tools": json.dumps([TOOL])}


DIALECTS = {
    write.__name__[1:]: write
    for write in (_openai, _responses, _anthropic, _gemini, _bedrock, _swift, _sharegpt)
}

EARLIER = [turn("user", "First?"), turn("assistant", "Wrong.")]


def expected_pair(prompt, good, bad):
    turns = [EARLIER[0], EARLIER[1] | {"train": False}, turn("user", prompt), turn("assistant", good)]
    return Preference(turns, chosen_turns=1, rejected=[turn("assistant", bad)])


def _asked(prompt, *answers):
    return [*EARLIER, turn("user", prompt), *(turn("assistant", answer) for answer in answers)]


def _said(answer):
    return [turn("assistant", answer)]


def _candidate(answer, label):
    return {"content": [{"text": answer}], "preferenceLabel": label}


def _scored(answer, score):
    return {"score": score, "completion": gemini_turn("model", {"text": answer})}


def _transcript(prompt, answer):
    return f"\n\nHuman: First?\n\nAssistant: Wrong.\n\nHuman: {prompt}\n\nAssistant: {answer}"


PAIRS = {
    "trl": lambda p, good, bad: {"prompt": _asked(p), "chosen": _said(good), "rejected": _said(bad)},
    "trl, implicit": lambda p, good, bad: {"chosen": _asked(p, good), "rejected": _asked(p, bad)},
    "ultrafeedback": lambda p, good, bad: {
        "prompt": p,
        "chosen": _asked(p, good),
        "rejected": _asked(p, bad),
        "messages": _asked(p, good),
        "score_chosen": 8.5,
    },
    "prompt repeated": lambda p, good, bad: {
        "prompt": p,
        "chosen": _asked(p, good),
        "rejected": _asked(p, bad),
    },
    "anthropic": lambda p, good, bad: {"chosen": _transcript(p, good), "rejected": _transcript(p, bad)},
    "sharegpt": lambda p, good, bad: {
        "conversations": _asked(p),
        "chosen": spoken("gpt", good),
        "rejected": spoken("gpt", bad),
    },
    "alpaca": lambda p, good, bad: {
        "instruction": p,
        "history": [["First?", "Wrong."]],
        "chosen_response": good,
        "rejected_response": bad,
    },
    "swift": lambda p, good, bad: {"messages": _asked(p, good), "rejected_response": bad},
    "swift, whole": lambda p, good, bad: {"messages": _asked(p, good), "rejected_messages": _asked(p, bad)},
    "swift, query": lambda p, good, bad: {
        "query": p,
        "history": [["First?", "Wrong."]],
        "response": good,
        "rejected_response": bad,
    },
    "openai": lambda p, good, bad: {
        "input": {"messages": _asked(p), "tools": [], "parallel_tool_calls": True},
        "preferred_output": _said(good),
        "non_preferred_output": _said(bad),
    },
    "gemini": lambda p, good, bad: {
        "contents": _asked(p),
        "completions": [_scored(bad, 0), _scored(good, 1)],
    },
    "bedrock": lambda p, good, bad: {
        "messages": [
            *_asked(p),
            {
                "role": "assistant",
                "candidates": [_candidate(bad, "non-preferred"), _candidate(good, "preferred")],
            },
        ]
    },
}
