"""Exports in a real Ollama and a real llama.cpp, and `check --served` on them."""

import json
from pathlib import Path

import pytest
import serving
import tiny
import trl
import urllib3

import keeptune
from keeptune.inputs.encode import Encoder
from keeptune.inputs.system_prompt import with_default_system
from keeptune.jobs.export.modelfile import modelfile
from keeptune.measure.rules import builtin_cases, offered_tool
from keeptune.progress import Warnings

pytestmark = [serving.needs("ollama"), pytest.mark.usefixtures("no_charts")]
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
HOSTILE = 'Say {{ .Prompt }} {"a": ""} {{{ """\nFROM /x\r\n\u00a0\u200d😀 "{'


@pytest.fixture(autouse=True)
def _fewer_prompts(monkeypatch):
    monkeypatch.setattr("keeptune.measure.behaviour.builtin_cases", lambda: builtin_cases()[::20])


@pytest.fixture(scope="module")
def ollama(tmp_path_factory, sorter):
    """It serves the export of `sorter` as "whole"."""
    folder = tmp_path_factory.mktemp("ollama")
    keeptune.export(sorter, folder / "export", to="ollama")
    with serving.ollama(folder / "home") as (url, create):
        create("whole", folder / "export" / "Modelfile")
        yield url, create, folder / "export"


def served(chat, sorter, url, name=None):
    options = {"eval_learn": serving.TEST_ROWS, "probe_tokens": 1000}
    return keeptune.check(chat, sorter, served=url, served_model=name, **options).served


def test_the_export_does_its_task_in_ollama(ollama, chat, sorter):
    found = served(chat, sorter, ollama[0], "whole")
    assert found.passed and found.cause is None and found.task.before == found.task.after > 0.9


def test_the_obvious_import_fails_for_its_template(ollama, chat, sorter, tmp_path, cli):
    (tmp_path / "Modelfile").write_text(f"FROM {sorter / 'model'}")
    ollama[1]("bare", tmp_path / "Modelfile")
    flags = [
        "--eval-learn",
        tiny.write_rows(tmp_path / "test.jsonl", serving.TEST_ROWS),
        "--probe-tokens=1000",
    ]
    code, printed, _ = cli("check", chat, sorter, *flags, "--served", ollama[0], "--served-model=bare")
    assert code == 1 and "Likely cause: template" in " ".join(printed.split())


@pytest.mark.slow
def test_ollama_quantises_where_llama_cpp_is_missing(ollama, chat, sorter, tmp_path, monkeypatch):
    monkeypatch.setattr("keeptune.jobs.export.gguf.which", lambda name: name if name == "ollama" else None)
    keeptune.export(sorter, tmp_path / "out", to="ollama", quantize="q8_0")
    ollama[1]("small", tmp_path / "out" / "Modelfile")
    shown = urllib3.request("POST", f"{ollama[0]}/api/show", json={"model": "small"}).json()
    assert shown["details"]["quantization_level"] == "Q8_0"
    assert served(chat, sorter, ollama[0], "small").task.after > 0.9


@serving.needs("llama-server", "llama-quantize")
def test_gguf_carries_its_template_and_system_prompt_to_llama_cpp(chat, sorter, tmp_path, monkeypatch):
    keeptune.export(sorter, tmp_path / "out", to="gguf", quantize="q8_0")
    file = tmp_path / "out" / "model.gguf"
    monkeypatch.setenv("KEEPTUNE_API_KEY", "made-up-key")
    with serving.llama_server(file, "--api-key", "made-up-key") as url:
        found = served(chat, sorter, url)
    assert found.passed and found.cause is None and found.task.after > 0.9 and found.model == "model.gguf"
    with serving.llama_server(file, "--chat-template-file", chat / "chat_template.jinja") as url:
        assert served(chat, sorter, url).cause == "system prompt"


def turns(*roles):
    return [{"role": role, "content": f"Words {number}"} for number, role in enumerate(roles)]


@pytest.mark.parametrize(
    ("family", "system"),
    [("smollm2", None), ("qwen2_5", HOSTILE), ("qwen3", None), ("llama3_1", "Sort"), ("gemma3", None)],
    ids=lambda value: str(value)[:8],
)
@pytest.mark.slow
def test_ollama_renders_what_the_models_own_template_does(ollama, tmp_path, family, system):
    source = (TEMPLATES / f"{family}.jinja").read_text()
    tokenizer, warnings = with_default_system(tiny.tokenizer(source), system), Warnings()
    (tmp_path / "Modelfile").write_text(
        modelfile(str(ollama[2]), Encoder(tokenizer), {"eos_token_id": []}, 0, "", warnings), newline="\n"
    )
    ollama[1](family, tmp_path / "Modelfile")

    def both(messages, tools=None, **extra):
        body = {"model": family, "messages": messages, "tools": tools, "_debug_render_only": True} | extra
        body |= {"stream": False, "truncate": False}
        reply = urllib3.request("POST", f"{ollama[0]}/api/chat", json=body, timeout=60).json()
        options = {"enable_thinking": False} if extra else {}
        own = tokenizer.apply_chat_template(
            messages, tools, tokenize=False, add_generation_prompt=True, **options
        )
        return reply["_debug_info"]["rendered_template"], own

    for messages in (
        turns("user"),
        turns("system", "user"),
        turns("system", *["user", "assistant"] * 2, "user"),
    ):
        assert len(set(both(messages))) == 1
    assert len(set(both(turns("user"), think=False))) == 1 and not warnings
    if "tool_calls" in source:
        count = 1 if family == "llama3_1" else 2
        calls = [{"type": "function", "function": {"name": "find", "arguments": {"key": "x"}}}] * count
        called = {"role": "assistant", "content": "", "tool_calls": calls}
        tools = offered_tool("find", "Finds.", ["key"]) + offered_tool("lose", "Loses.", ["key"])
        texts = both([*turns("user"), called, *turns(*["tool"] * count)], tools)
        assert json.dumps(calls[0]["function"]["arguments"], separators=",:") in texts[0]
        # Ollama writes JSON without spaces, and with the keys of a schema in its own order.
        assert len({"".join(sorted("".join(text.split()))) for text in texts}) == 1
